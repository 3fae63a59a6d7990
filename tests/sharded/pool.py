"""Four Gloo ranks that start once and run one function after another."""

import multiprocessing
import os
import signal
import traceback
import uuid
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

SIZE = 4
_PATIENCE = 300
SLOW_IMPORTS = [
    "peft",
    "pytest",
    "qrefit._link",
    "qrefit._sharded.source",
    "qrefit.engines._embedded",
    "qrefit._kernels.cpu.launch",
    "torch._inductor.config",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
]


def _serve(rank, root, store, pipe):
    os.chdir(root)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    timeout = timedelta(seconds=_PATIENCE)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=SIZE, timeout=timeout)
    while True:
        function, arguments, last = pipe.recv()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always")
                pipe.send((function(rank, *arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
        if last:
            os._exit(0)  # As a trainer's rank would. It is how those that wait for this one learn of the death.


class Pool:
    """The ranks are forked from a fresh interpreter, so they share one import and none of pytest's threads.

    They work in the folder `root`.
    """

    def __init__(self, root):
        self._root, self._ranks = root, []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        store = self._root / uuid.uuid4().hex
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._root, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def run(self, function, *arguments, dying=()):
        """The results of `function(rank, *arguments)` on all ranks but the `dying` ones."""
        if not self._ranks:
            self._start()
        waiting, results = {}, {}
        for rank, (_, pipe) in enumerate(self._ranks):
            pipe.send((function, arguments, bool(dying)))
            if rank not in dying:
                waiting[pipe] = rank
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE)
                assert ready, f"Ranks {list(waiting.values())} hang."
                for pipe in ready:
                    rank = waiting.pop(pipe)
                    results[rank], failure = pipe.recv()
                    assert failure is None, f"On rank {rank}:\n{failure}"
        except BaseException:
            self.close()
            raise
        if dying:
            self.close()
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process, pipe in self._ranks:
            process.kill()
            process.join()
            pipe.close()
        self._ranks = []
