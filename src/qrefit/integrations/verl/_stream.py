"""verl's one-pass stream of weights, read by all ranks from a thread while their event loops go on."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from qrefit._errors import QrefitError, SyncError

T = TypeVar("T")

_END: Any = object()


def _reader(weights: Iterable[T] | AsyncIterable[T]) -> Callable[[], T]:
    if not isinstance(weights, AsyncIterable):
        items = iter(weights)
        return lambda: next(items, _END)
    loop, arriving = asyncio.get_running_loop(), aiter(weights)

    # Never ahead of the reader: a checkpoint engine's tensors are views of a buffer that it fills again.
    async def receive() -> T:
        return await anext(arriving, _END)

    return lambda: asyncio.run_coroutine_threadsafe(receive(), loop).result()


class Blocking(Iterator[T]):
    """An iterator for another thread. It has no `close`, so a reader that gives up cannot end the stream.

    An error of the stream's own is raised again for each later reader.
    """

    def __init__(self, weights: Iterable[T] | AsyncIterable[T]) -> None:
        self._read = _reader(weights)
        self._error: Exception | None = None

    def __next__(self) -> T:
        if self._error is not None:
            raise self._error
        try:
            item = self._read()
        except Exception as error:
            self._error = error
            raise
        if item is _END:
            raise StopIteration
        return item


async def in_thread(work: Callable[[], T]) -> T:
    """Runs `work` on this thread's GPU and stream, which a new thread would not inherit."""
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run() -> T:
        with contextlib.ExitStack() as scope:
            if stream is not None:
                scope.enter_context(torch.cuda.device(stream.device))
                scope.enter_context(torch.cuda.stream(stream))
            return work()

    return await asyncio.to_thread(run)


def finish(work: Callable[[], T], stream: Iterable[Any] = ()) -> T:
    """Does this rank's work, and reads the stream to its end, since each item is a collective call.

    If one rank's work fails, all raise. But if the stream itself fails, the other ranks are waiting in its next call,
    and only raising at once ends the job.
    """
    try:
        result = work()
    except Exception as error:
        _compare_outcomes(stream, error)
        raise
    _compare_outcomes(stream, None)
    return result


async def together(work: Awaitable[Any]) -> None:
    """A collective call. If one rank's work fails, all raise."""
    try:
        await work
    except Exception as error:
        await in_thread(functools.partial(_compare_outcomes, (), error))
        raise
    await in_thread(lambda: _compare_outcomes((), None))


def _compare_outcomes(stream: Iterable[Any], failure: Exception | None) -> None:
    deque(stream, maxlen=0)
    outcomes: list[str | None] = [None] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(outcomes) > 1:
        kind = "" if isinstance(failure, QrefitError) else f"{type(failure).__name__}: "
        dist.all_gather_object(outcomes, failure and f"{kind}{failure}")
    for rank, outcome in enumerate(outcomes):
        if failure is None and outcome is not None:
            raise SyncError(f"The rollout failed on rank {rank}. {outcome}")
