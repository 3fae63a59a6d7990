"""Engines that serve half of each request, its prefill or its decoding. They take one version together, or none.

gate     All hold new requests back, and name the *rooms* of those that run: the numbers that pair two halves.
gate     All let the other halves of those in, and wait for them to end: prefill first, since it waits for decode.
rounds   As for any engine.
prepare  All vote. From here on one that hears no verdict blocks itself, since the others may have committed.
commit   Only if all have voted for it.
"""

from collections.abc import Iterable, Mapping

from qrefit._errors import SyncError
from qrefit._link.replica import Replica, result_of
from qrefit._transaction import messages as m

_ROLES = ("prefill", "decode")


def _roles(replicas: Iterable[Replica]) -> dict[Replica, str]:
    return {replica: role for replica in replicas if (role := replica.hello.get("role"))}


def require_both(replicas: Iterable[Replica]) -> None:
    roles = _roles(replicas)
    for role in _ROLES:
        if roles and role not in roles.values():
            raise SyncError(
                f"{next(iter(roles)).endpoint.name} serves half of each request, and no {role} engine is given with "
                "it. Nothing changed. Give connect the router's URL, or all its engines, on one rank."
            )


class Halves:
    """Those of a trainer rank's engines that are halves, in one attempt."""

    def __init__(self, replicas: Iterable[Replica], attempt: str) -> None:
        self._roles, self._attempt = _roles(replicas), attempt
        self.undecided = True  # No engine has been told to commit.

    def share_failure(self) -> None:
        """If one has dropped out, all do."""
        failed = [replica for replica in self._roles if replica.error is not None]
        if failed and self.undecided:
            for replica in self._roles:
                replica.error = replica.error or f"It commits only together with {failed[0].endpoint.name}."

    def _ask(self, requests: Mapping[Replica, m.InAttempt]) -> None:
        for future in [replica.post(request) for replica, request in requests.items()]:
            result_of(future)
        self.share_failure()

    def drain(self) -> None:
        """Ends with no request running, and none that only one side has let in."""
        self._ask(dict.fromkeys(self._roles, m.Gate(attempt=self._attempt, number=0, rooms=[], drain=False)))
        rooms = sorted({room for replica in self._roles for room in replica.replies.get("gate", {}).get("rooms", ())})
        for number, turn in enumerate(_ROLES, 1):
            self._ask(
                {
                    replica: m.Gate(attempt=self._attempt, number=number, rooms=rooms, drain=role == turn)
                    for replica, role in self._roles.items()
                }
            )

    def prepare(self, image: str | None) -> None:
        """Afterwards either all have dropped out, or all are to commit."""
        self._ask(dict.fromkeys(self._roles, m.Prepare(attempt=self._attempt, image=image)))
        self.undecided = any(replica.error is not None for replica in self._roles)
