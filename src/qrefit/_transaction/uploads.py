"""The coordinator's part in weights that come over HTTP. It keeps them in its depot, from which the ranks pull."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from qrefit._errors import SyncError
from qrefit._transaction import messages as m
from qrefit._transaction.transaction import Transaction
from qrefit._transport.depot import Depot
from qrefit._transport.hosts import address_towards
from qrefit._transport.lane import KINDS
from qrefit._transport.wire import Message

_AHEAD = 2  # Rounds that may wait in the depot.


class Uploads:
    """The depot, and the ranks' way to it. It `listens` unless the ranks are in this process."""

    def __init__(self, ranks: Callable[[m.Typed], list[Message]], *, listens: bool) -> None:
        self._ranks, self._listens = ranks, listens
        self.depot = Depot(m.LEASE_SECONDS)
        self._pushed_in = ""  # The attempt for which the ranks last opened their lane.

    def _addresses(self, members: list[Message]) -> Iterator[Message]:
        """One for ranks on this host, and then one for the others. No port opens until some rank needs it."""
        giver = self.depot.giver
        if self._listens:
            giver.listen_near()
            giver.withdraw()
        yield giver.address
        if store := members[0].get("store"):
            giver.listen_far(address_towards(store[0]))
            yield giver.address

    def open(self, request: m.Open, members: list[Message]) -> list[Message]:
        """Has the ranks open all the lanes that they lack to the depot."""
        for address in self._addresses(members):
            sources = [source | {"address": address | {"kind": "bytes"}} for source in request.sources]
            replies = self._ranks(replace(request, sources=sources, kinds=list(KINDS), relay=False))
            if not any(reply["failed"] for reply in replies):
                break
            request = replace(request, fresh=False)
        return replies

    def put(self, request: m.Put, payload: Any, attempt: Transaction | None) -> None:
        """Only the open attempt may leave anything, and only for the rounds that come next."""
        if attempt is None:
            raise SyncError("The engine does not know this attempt. It may have restarted.")
        if attempt.outcome is None and not attempt.rounds - 1 <= request.number <= attempt.rounds + _AHEAD:
            raise SyncError(f"A parcel of round {request.number} came where round {attempt.rounds} was due.")
        self.depot.put(request.to_dict(), request.note, payload)
        if attempt.outcome is not None:  # Its next round gets the reason.
            self.depot.end(request.attempt)

    @contextmanager
    def pushed(
        self, request: m.Bucket | m.Chunk | m.LoraPart, payload: Any, members: list[Message]
    ) -> Iterator[m.Typed]:
        """The step for a message that may bring its bytes along. They are in the depot meanwhile."""
        if not len(payload):
            yield replace(request, upload=None)
            return
        if self._pushed_in != request.attempt:
            self._open_lanes(members)
            self._pushed_in = request.attempt
        number = request.start if isinstance(request, m.Chunk) else request.number
        upload = {"attempt": request.attempt, "number": number}
        self.depot.put(upload, {}, payload)
        try:
            yield replace(request, upload=upload)
        finally:
            self.depot.release(request.attempt, number)

    def _open_lanes(self, members: list[Message]) -> None:
        for address in self._addresses(members):
            try:
                self._ranks(m.OpenDepot(address=address))
                return
            except SyncError as error:
                cause = error
        raise SyncError(f"The engine's ranks do not reach its front end. {cause}")
