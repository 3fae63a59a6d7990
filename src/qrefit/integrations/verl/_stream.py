"""verl's one-pass stream of weights, read from a thread while its event loop goes on."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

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
