"""What a lane carries, and the two ends of the mover that carries it."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from qrefit._transport.control import TICK
from qrefit._transport.memory import SharedMemory
from qrefit._transport.wire import Message


class Filling:
    """How many of a cargo's bytes have arrived. A relay forwards those while the rest are on their way."""

    def __init__(self) -> None:
        self._changed, self._filled = threading.Condition(), 0
        self._failure: str | None = None

    def advance(self, filled: int) -> None:
        with self._changed:
            if self._failure is None:  # An aborted NCCL operation completes, without its bytes.
                self._filled = filled
            self._changed.notify_all()

    def fail(self, reason: str) -> None:
        with self._changed:
            self._failure = reason
            self._changed.notify_all()

    def reaches(self, end: int, seconds: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._filled >= end or self._failure is not None, seconds)
            if self._filled < end and self._failure is not None:
                raise OSError(f"the relay's own source failed: {self._failure}")
            return self._filled >= end


@dataclass(frozen=True, eq=False)
class Cargo:
    """Flat bytes, and a note about them. `memory` is set if `data` is a view into it, and lets them be lent."""

    note: Message
    data: torch.Tensor
    memory: SharedMemory | None = None
    filling: Filling | None = field(default=None, repr=False)  # Set by the lane that receives it.

    def has(self, end: int, seconds: float = 0) -> bool:
        """Whether the first `end` bytes are there within `seconds`. Raises if they never will be."""
        return self.filling is None or self.filling.reaches(end, seconds)

    def wait_for(self, end: int, meanwhile: Callable[[], None]) -> None:
        while not self.has(end, TICK):
            meanwhile()


def chunks(size: int, largest: int) -> list[slice]:
    """The pieces in which `size` bytes move. Each relay adds one piece's time, so a small cargo has small pieces."""
    step = min(max(size // 32 // 4096 * 4096, largest // 32), largest)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def own_stream(device: torch.device) -> "torch.cuda.Stream | None":
    """A stream on which transfers wait neither for the model's work nor for each other."""
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def on_stream(stream: "torch.cuda.Stream | None") -> contextlib.AbstractContextManager[None]:
    """`torch.cuda.stream(None)` would start CUDA in a process that has a GPU and does not use it."""
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


def copy_now(target: torch.Tensor, source: torch.Tensor, stream: "torch.cuda.Stream | None") -> None:
    """A copy that is finished on return, so that another process may read it."""
    with on_stream(stream):
        target.copy_(source)
    if stream is not None:
        stream.synchronize()


class Giving(Protocol):
    """A mover's end in the giver."""

    def give(self, header: Message, cargo: Cargo) -> None:
        """Sends the header, with whatever the other end needs to know, and the bytes."""

    def close(self) -> None: ...


class Taking(Protocol):
    """A mover's end in the lane."""

    def place(self, header: Message) -> torch.Tensor:
        """Where the bytes that the header announces are, or will be."""

    def fill(self, data: torch.Tensor, filling: Filling) -> None:
        """Returns when they are all there."""

    def close(self) -> None: ...
