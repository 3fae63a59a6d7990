"""What the coordinator knows about the image that its ranks hold."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qrefit._errors import SyncError
from qrefit._transaction.messages import Begin, Chunk, OnImage, Typed
from qrefit._transport.wire import Message


class Images:
    """The coordinator's record of its ranks' image.

    `name` is that of the last committed one, while the ranks hold it or can restore it. A trainer of the first release
    sends one whole image, and names it by its digest.
    """

    def __init__(self, ranks: Callable[[Typed], list[Message]]) -> None:
        self._ranks = ranks
        self._place: str | None = None
        self._whole_bytes: int | None = None  # Of such a whole image.
        self._received = 0
        self.name: str | None = None

    def _ask(self, action: str, **arguments: Any) -> list[Message]:
        return self._ranks(OnImage(action=action, arguments=arguments))

    def open(self, begin: Begin, members: list[Message]) -> None:
        moves = begin.image not in ("auto", self._place) and members[0]["device"] == "cuda"
        if self._place is None or moves or begin.shares != (self._whole_bytes is None):
            self._place, self.name = begin.image, None
            replies = self._ask("create", place=begin.image, ranks=None if begin.shares else members)
            self._whole_bytes = replies[0].get("nbytes")
            if not begin.shares:
                self._ask("share", offers={each["host"]: each["offer"] for each in replies if "host" in each})
        if any(rank["stale"] for rank in self._ask("open", keep=begin.rollback is not None and self.name is not None)):
            self.name = None
        self._received = 0

    def admit(self, chunk: Chunk) -> None:
        room = min((self._whole_bytes or 0) - self._received, 2**31 - 1)
        if chunk.start != self._received or not 0 < chunk.nbytes <= room:
            raise SyncError(f"A chunk of {chunk.nbytes} bytes at {chunk.start} is not the next of the image.")
        if chunk.base not in (None, self.name):
            raise SyncError("A delta names another base than the engine's image.")
        self._received += chunk.nbytes

    def seal(self, expected: str | None) -> list[str]:
        """The layers that changed, once every rank's image is known to be the trainer's."""
        if self._whole_bytes not in (None, self._received):
            raise SyncError(f"Only {self._received} of the image's {self._whole_bytes} bytes arrived.")
        replies = self._ask("seal")
        if any(reply["digest"] not in (None, expected) for reply in replies):
            self.name = None  # The base itself may be what is damaged.
            raise SyncError("The engine's image does not have the trainer's digest. The next sync sends all of it.")
        return sorted({layer for reply in replies for layer in reply["changed"]})

    def undo(self) -> None:
        name, self.name = self.name, None
        if self._place is not None and all(reply["whole"] for reply in self._ask("undo")):
            self.name = name

    def drop(self) -> None:
        held, self._place, self.name = self._place, None, None
        if held:
            with suppress(SyncError):
                self._ask("drop")
