"""verl's one-pass stream of weights, read from a thread while its event loop goes on."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_END: Any = object()


def blocking(weights: Iterable[T] | AsyncIterable[T]) -> Iterator[T]:
    """An iterator for another thread. It has no `close`, so a reader that gives up cannot end the stream."""
    if not isinstance(weights, AsyncIterable):
        items = iter(weights)
        return iter(lambda: next(items, _END), _END)
    loop, arriving = asyncio.get_running_loop(), aiter(weights)

    # Never ahead of the reader: a checkpoint engine's tensors are views of a buffer that it fills again.
    async def receive() -> T:
        return await anext(arriving, _END)

    return iter(lambda: asyncio.run_coroutine_threadsafe(receive(), loop).result(), _END)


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
