"""An interpreter that has already imported the large libraries. A verl job starts a dozen processes that need them.

`warm_python.py --listen ADDRESS MODULES` does the imports, in the background.
`python -S warm_python.py ADDRESS ARGUMENTS` then acts as `python ARGUMENTS` would: a fork of the listener takes over
its arguments, environment and output.
"""

import importlib
import os
import runpy
import signal
import sys
from multiprocessing import connection, reduction

# Not verl, which loads its plugins as it is imported.
PRELOADED = "torch.distributed.fsdp tensordict pandas datasets peft hydra"
PRELOADED += " transformers.models.qwen3_moe.modeling_qwen3_moe transformers.models.auto.processing_auto"


def become(caller):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    arguments, environment, folder = caller.recv()
    for output in (1, 2):
        os.dup2(reduction.recv_handle(caller), output)
    os.environ.update(environment)
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # vLLM needs that only as it is imported. Ray would see no GPU.
        del os.environ["CUDA_VISIBLE_DEVICES"]
    os.chdir(folder)
    sys.argv = [each for each in arguments if each not in ("-u", "-m")]
    if "-m" in arguments:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
    caller.send("done")


def listen(address, others):
    sys.path.pop(0)  # This folder's files would hide packages of their names.
    listener = connection.Listener(address, backlog=64)
    if os.fork():  # Callers can connect from now on, and wait until the imports are done.
        os._exit(0)
    for name in (*PRELOADED.split(), *others):
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept() as caller:
            if not os.fork():
                return become(caller)


def call(address, arguments):
    with connection.Client(address) as listener:
        listener.send((arguments, dict(os.environ), os.getcwd()))
        for output in (1, 2):
            reduction.send_handle(listener, output, None)
        try:
            listener.recv()
        except EOFError:  # The fork has raised, or Ray has ended it.
            sys.exit(1)


if __name__ == "__main__":
    if sys.argv[1] == "--listen":
        listen(sys.argv[2], sys.argv[3:])
    else:
        call(sys.argv[1], sys.argv[2:])
