"""Stands in for Ray, whose cluster is too heavy for two cores: an actor is a process behind a Unix socket.

Classes and arguments travel by Ray's own pickler. Each process runs this file as a script.
"""

import asyncio
import contextlib
import inspect
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path
from types import SimpleNamespace

from ray import cloudpickle


class Handle:
    """`handle.method(...)` blocks, and `await handle.method.remote(...)` is Ray's spelling."""

    def __init__(self, path):
        self.path = str(path)

    def run(self, function, *args, **kwargs):
        """Calls `function(actor, ...)` in the actor's process, on its event loop."""
        with Client(self.path) as connection:
            connection.send_bytes(cloudpickle.dumps((function, args, kwargs)))
            result, error = cloudpickle.loads(connection.recv_bytes())
        if error is not None:
            raise error
        return result

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def call(*args, **kwargs):
            return self.run(lambda actor: getattr(actor.instance, name)(*args, **kwargs))

        call.remote = lambda *args, **kwargs: asyncio.to_thread(call, *args, **kwargs)
        return call


@contextlib.contextmanager
def actor(path, **environment):
    """An empty actor. What `Handle.run` gives it as `.instance` receives the method calls."""
    environment = os.environ | environment
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    with Path(f"{path}.log").open("w") as log:
        command = [sys.executable, "-m", "tests.sglang.verl_actors", str(path)]
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        while not Path(f"{path}.ready").exists():
            assert process.poll() is None, Path(f"{path}.log").read_text()
            time.sleep(0.1)
        yield Handle(path)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(Path(f"{path}.log").read_text()[-4000:])


def serve(path):
    loop, state = asyncio.new_event_loop(), SimpleNamespace()

    async def answer(message):
        try:
            function, args, kwargs = cloudpickle.loads(message)
            result = function(state, *args, **kwargs)
            return cloudpickle.dumps((await result if inspect.isawaitable(result) else result, None))
        except Exception as error:
            traceback.print_exc()
            return cloudpickle.dumps((None, error))

    def converse(connection):
        with connection:
            connection.send_bytes(asyncio.run_coroutine_threadsafe(answer(connection.recv_bytes()), loop).result())

    # As in Ray, the loop is not in the main thread.
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with Listener(path, backlog=16) as listener:
        Path(f"{path}.ready").touch()
        while True:
            threading.Thread(target=converse, args=(listener.accept(),), daemon=True).start()


if __name__ == "__main__":
    serve(sys.argv[1])
