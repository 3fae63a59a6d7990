"""What the coordinator knows about the checkpoint image that its ranks hold."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qrefit._errors import SyncError
from qrefit._transport.wire import Message

Ranks = Callable[..., list[Message]]


class Images:
    """The coordinator's record of the image that its ranks hold.

    `digest` names the last committed image, while the ranks hold it or can restore it.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._place: str | None = None
        self._size = self._received = 0
        self.digest: str | None = None

    def open(self, place: str, members: list[Message], *, keep: bool) -> None:
        if self._place is None or (place not in ("auto", self._place) and members[0]["device"] == "cuda"):
            self._place, self.digest = place, None
            owners = self._ranks({"op": "image_create", "place": place, "ranks": members})
            self._ranks(
                {"op": "image_share", "offers": {each["host"]: each["offer"] for each in owners if "host" in each}}
            )
        reply = self._ranks({"op": "image_open", "keep": keep and self.digest is not None})[0]
        self._place, self._size, self._received = reply["place"], reply["nbytes"], 0

    def receive(self, chunk: Message, payload: Any) -> list[Message]:
        if chunk["start"] != self._received or not 0 < chunk["nbytes"] <= min(self._size - self._received, 2**31 - 1):
            raise SyncError(f"A chunk of {chunk['nbytes']} bytes at {chunk['start']} is not the next of the image.")
        if chunk["base"] not in (None, self.digest):
            raise SyncError("A delta names another base than the engine's image.")
        self._received += chunk["nbytes"]
        return self._ranks(chunk, payload)

    def seal(self, expected: str | None) -> list[str]:
        """The layers that changed, once every host's image is known to be the trainer's."""
        if self._received != self._size:
            raise SyncError(f"Only {self._received} of the image's {self._size} bytes arrived.")
        owners = [reply for reply in self._ranks({"op": "image_seal"}) if "digest" in reply]
        if any(owner["digest"] != expected for owner in owners):
            self.digest = None  # The base itself may be what is damaged.
            raise SyncError("The engine's image does not have the trainer's digest. The next sync sends all of it.")
        return sorted({layer for owner in owners for layer in owner["changed"]})

    def undo(self) -> None:
        digest, self.digest = self.digest, None
        if self._place is not None and all(reply["whole"] for reply in self._ranks({"op": "image_undo"})):
            self.digest = digest

    def drop(self) -> None:
        held, self._place, self.digest = self._place, None, None
        if held:
            with suppress(SyncError):
                self._ranks({"op": "image_drop"})
