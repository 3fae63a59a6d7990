"""Cuts runs into ranges of tiles, and shares the ranges among as many threads as PyTorch uses."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from qrefit._kernels.cpu import compiler, kernels
from qrefit._kernels.cpu.elements import INFINITY
from qrefit._kernels.jobs import Repeat, Run, Step

TASK_ELEMENTS = 1 << 20  # About 0.3 ms, against 0.05 ms to wake a thread.
COPY_ELEMENTS = 1 << 23  # Of strided matrices, made contiguous at a time.


class _Work(NamedTuple):
    """A run, and the arrays that its kernel reads and writes. Tasks refer to it, so these outlive every call."""

    kernel: Callable[..., None]
    run: Run
    addresses: np.ndarray
    peaks: np.ndarray  # [matrices, tiles]
    copy: torch.Tensor | None = None


_Task = tuple[_Work, int, int]


def launch(step: Step, runs: Sequence[Run], device: torch.device, fault: torch.Tensor | None = None) -> Repeat | None:
    """Do `step` to all runs, and return when it is done."""
    works = []
    for run in runs:
        addresses = run.addresses()
        kernel, tiles = _kernel_and_tiles(step, run.dtype, run.rows, run.cols)
        peaks = np.empty((len(addresses), tiles), np.int32)
        works.append(_Work(kernel, run._replace(sources=()) if run.contiguous else run, addresses, peaks))
    _do_all(step, works, fault)
    return functools.partial(_do_all, step, works, fault) if all(run.contiguous for run in runs) else None


def _do_all(step: Step, works: list[_Work], fault: torch.Tensor | None) -> None:
    tasks = []
    for work in works:
        if work.run.contiguous:
            tasks += _tasks(work, 0, len(work.addresses))
        else:
            _do_strided(work)
    _do(tasks, sum(work.run.rows * work.run.cols * len(work.addresses) for work in works if work.run.contiguous))

    for work in works:
        if step.op == "measure":
            slots = np.asarray((ctypes.c_int32 * len(work.peaks)).from_address(work.run.amax))
            np.maximum(slots, work.peaks.max(axis=1), out=slots)
        elif fault is not None and work.peaks.max() >= INFINITY:
            fault.clamp_(max=work.run.tag + int(np.argmax(work.peaks.max(axis=1) >= INFINITY)))


@functools.lru_cache(maxsize=1024)
def _kernel_and_tiles(step: Step, source: torch.dtype, rows: int, cols: int) -> tuple[Callable[..., None], int]:
    return _kernel(step, source, kernels.lanes_for(step, rows, cols)), kernels.tiles_for(step, rows, cols)


@functools.cache
def _kernel(step: Step, source: torch.dtype, lanes: int) -> Callable[..., None]:
    return compiler.load(kernels.build(step, source, lanes), len(kernels.Arguments._fields))


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(threads, thread_name_prefix="qrefit-kernel")


def _tasks(work: _Work, first: int, stop: int) -> list[_Task]:
    tiles = work.peaks.shape[1]
    length = max(1, TASK_ELEMENTS * tiles // (work.run.rows * work.run.cols))
    return [(work, begin, min(begin + length, stop * tiles)) for begin in range(first * tiles, stop * tiles, length)]


def _do_strided(work: _Work) -> None:
    stack, size = work.run.sources, work.run.rows * work.run.cols
    assert isinstance(stack, torch.Tensor)
    at_once = max(1, COPY_ELEMENTS // size)
    for first in range(0, len(stack), at_once):
        copy = stack.detach()[first : first + at_once].contiguous()
        work.addresses[first : first + len(copy)] = work.run._replace(sources=copy).addresses()
        _do(_tasks(work._replace(copy=copy), first, first + len(copy)), copy.numel())


def _do(tasks: list[_Task], elements: int) -> None:
    threads, pending = torch.get_num_threads(), iter(tasks)
    wanted = min(threads, len(tasks), elements // TASK_ELEMENTS)
    helpers = []
    try:
        for _ in range(wanted - 1):
            helpers.append(_pool(os.getpid(), threads - 1).submit(_drain, pending))
        _drain(pending)
    finally:
        # After Ctrl-C too, no thread may go on writing to memory that the caller is about to free.
        for _ in pending:
            pass
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def _drain(pending: Iterator[_Task]) -> None:
    for (kernel, run, addresses, peaks, _), begin, end in pending:
        kernel(
            addresses.ctypes.data, peaks.shape[1], peaks.ctypes.data, run.rows, run.cols,
            run.data, run.scale, run.global_scale, run.amax, run.tag, begin, end,
        )  # fmt: skip
