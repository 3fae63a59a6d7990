"""Calls that may never return, on threads that the caller can stop waiting for.

`ThreadPoolExecutor` does not suit: it refuses work once the main thread has ended, and then waits for its own for ever.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def _fulfil(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """Runs `work` on a thread of its own."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=_fulfil, args=(future, work), name=name, daemon=True).start()
    return future


class Serial:
    """One thread that runs calls in the order in which they are given."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def _run(self) -> None:
        while job := self._jobs.get():
            _fulfil(*job)
            del job  # It may hold a bucket.

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((future, work))
        return future

    def close(self) -> None:
        """The thread ends after the calls that it has been given."""
        self._jobs.put(None)


class Crew:
    """A thread for each core, up to `most`, which take calls in turn. Each starts with its first call.

    It goes by the cores, and not by PyTorch's threads, of which torchrun and engines leave a process only one.
    """

    def __init__(self, name: str, most: int) -> None:
        self._name, self.size = name, min(most, os.cpu_count() or 1)
        self._threads: deque[Serial] = deque()
        self._lock, self._closed = threading.Lock(), False

    def submit(self, work: Callable[[], object]) -> None:
        """Once it is closed, nothing is done."""
        with self._lock:
            if not self._closed:
                self._threads.append(Serial(self._name) if len(self._threads) < self.size else self._threads.popleft())
                self._threads[-1].submit(work)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._threads:
                self._threads.pop().close()


class Spares:
    """As `in_background`, on threads that are used again. Starting one takes as long as a message does."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._idle: list[tuple[int, Serial]] = []  # With the process, since a fork has none of its parent's threads.

    def submit(self, work: Callable[[], T]) -> Future[T]:
        try:
            process, thread = self._idle.pop()
        except IndexError:
            process = 0
        if process != os.getpid():
            thread = Serial(self._name)

        def run() -> T:
            try:
                return work()
            finally:
                self._idle.append((os.getpid(), thread))

        return thread.submit(run)
