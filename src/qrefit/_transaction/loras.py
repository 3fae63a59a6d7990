"""The coordinator's part in replacing a LoRA adapter. It needs no pause, and no attempt.

All ranks load the new adapter under an id of its own. Then the name leads to that id, while requests that are running
keep the old one. A cache is keyed by the id, so none is flushed.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from qrefit._errors import SyncError
from qrefit._transaction import messages as m
from qrefit._transaction.scores import Scores
from qrefit._transaction.uploads import Uploads
from qrefit._transport.wire import Message


class LoraHost(Protocol):
    """What the coordinator needs besides from an engine that serves adapters."""

    def is_pinned(self, name: str) -> bool:
        """Whether an adapter of this name has to stay on the GPU."""

    def redirect(self, name: str, lora_id: str) -> None:
        """New requests for this name get the adapter that the ranks hold under that id."""

    def take_unused(self) -> list[str]:
        """The ids that no name leads to, and that no request uses any more. Each is told once."""

    def score(self, prompts: list[list[int]], steps: int, seconds: float, lora: str) -> Scores:
        """As `Host.score`, with an adapter."""


class Loras:
    """Answers the requests about adapters, one at a time."""

    def __init__(self, host: LoraHost, ranks: Callable[[m.Typed], list[Message]], uploads: Uploads) -> None:
        self.host, self._ranks, self._uploads = host, ranks, uploads
        self._last = ""  # The upload that was taken last.

    def handle(self, request: m.LoraPart | m.LoraSwap, payload: Any, members: list[Message]) -> Message:
        if request.attempt == self._last:
            return {}
        if isinstance(request, m.LoraPart):
            with self._uploads.pushed(request, payload, members) as step:
                self._ranks(step)
            return {}
        # At each swap, and not as soon as one is unused: a request may have its id and not yet be counted.
        self._ranks(m.LoraDrop(ids=self.host.take_unused()))
        try:
            self._ranks(replace(request, pinned=self.host.is_pinned(request.name)))
        except SyncError:
            with suppress(SyncError):
                self._ranks(m.LoraDrop(ids=[request.attempt]))
            raise
        self.host.redirect(request.name, request.attempt)
        self._last = request.attempt
        return {}
