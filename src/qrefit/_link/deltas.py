"""Codes the rounds of a delta: on the GPU as lanes ask for them, or on several threads ahead of that."""

import functools
import threading
from collections.abc import Callable

import torch

from qrefit._kernels.changes import Changes
from qrefit._kernels.compare import digest
from qrefit._plan.boxes import Share
from qrefit._sender.image import SenderImage
from qrefit._transport import delta, packed
from qrefit._transport.cargo import Cargo
from qrefit._transport.threads import Crew
from qrefit._transport.wire import Message

MAX_CODERS = 8  # Each may hold a copy of a share's part of a round.
_CHANGES_AHEAD = 1 << 28  # A coder needs 11 bytes of the image's device for each.


class _Once:
    """A call that is made by the first thread to want its result. So a lane never waits in a coder's queue."""

    def __init__(self, work: Callable[[], Cargo | None]) -> None:
        self._work, self._lock = functools.cache(work), threading.Lock()

    def __call__(self) -> Cargo | None:
        with self._lock:
            return self._work()


def can_pack(image: SenderImage) -> bool:
    return image.device.type == "cuda" and image.most_changes() <= packed.MAX_CHANGES


class Deltas:
    """One attempt's deltas against the image's base. Ranks with the same share get the same bytes.

    If it `packs` them, a round is ready a moment after it is asked for.
    """

    def __init__(self, image: SenderImage, coders: Crew) -> None:
        self._image, self._coders, self._lock = image, coders, threading.Lock()
        self.packs = can_pack(image)
        self._ahead = 0 if self.packs else min(coders.size, _CHANGES_AHEAD // max(image.most_changes(), 1))
        self._coded: dict[tuple[int, str], _Once] = {}

    def cargo(self, number: int, name: str, share: Share) -> Cargo | None:
        """None if the round's own bytes have to go. `name` is the share's."""
        with self._lock:
            for ahead in range(number, len(self._image.rounds))[: 1 + self._ahead]:
                if (ahead, name) not in self._coded:
                    self._coded[ahead, name] = once = _Once(
                        functools.partial(_coded, self._image, ahead, share, self.packs)
                    )
                    if ahead != number:
                        self._coders.submit(once)
        return self._coded[number, name]()


def code(changes: Changes, size: int, *, packs: bool) -> tuple[Message, torch.Tensor]:
    """What a delta adds to its parcel's note, and its bytes."""
    if packs and len(changes.steps):
        header, coded = packed.encode(changes, size)
        return {"packed": header}, coded
    return {"delta": True}, torch.frombuffer(bytearray(delta.encode(changes)), dtype=torch.uint8)


def _coded(image: SenderImage, number: int, share: Share, packs: bool) -> Cargo | None:
    if (found := image.changed_part(number, share)) is None:
        return None
    (runs, data), changes = found
    note, coded = code(changes, len(data), packs=packs)
    return Cargo({"runs": runs, "digest": digest(data), **note}, coded) if len(coded) < len(data) else None
