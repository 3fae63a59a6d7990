"""What an engine says of itself when it is asked."""

from dataclasses import dataclass, field
from datetime import datetime, timezone

from qrefit._errors import EngineStatus
from qrefit._recipe import Recipe
from qrefit._transport.wire import Message


@dataclass(frozen=True)
class LastSync:
    """An engine's last commit. `seconds` run from its `begin`, and `received_bytes` are of all ranks together."""

    version: int
    time: datetime
    seconds: float
    pause_seconds: float
    received_bytes: int


@dataclass(frozen=True)
class LastError:
    """Why an engine's last failed sync failed."""

    time: datetime
    message: str


@dataclass(frozen=True)
class EngineReport(EngineStatus):
    """One engine's answer to `Link.status`. It tells of the syncs of all links.

    Attributes:
        reason: Why it is `blocked`, or why its state is `unknown`.
        recipe: With `activations` as its kernels treat them.
        ranks: For each rank, its `hostname`, `pid` and `device`.
        counts: Its `syncs`, `failures`, `rollbacks`, `lost_leases` and `received_bytes` since it started.
    """

    reason: str | None = None
    recipe: Recipe | None = None
    ranks: tuple[Message, ...] = ()
    last_sync: LastSync | None = None
    last_error: LastError | None = None
    counts: dict[str, int] = field(default_factory=dict)


def _dated(fields: Message, names: dict[str, object]) -> Message:
    return {name: fields[name] for name in names} | {"time": datetime.fromtimestamp(fields["time"], timezone.utc)}


def read_status(name: str, reply: Message) -> EngineReport:
    if "error" in reply:
        return EngineReport(name, "unknown", None, reply["error"])
    sync, error = reply["last_sync"], reply["last_error"]
    last = sync and LastSync(**_dated(sync, LastSync.__annotations__))
    failed = error and LastError(**_dated(error, LastError.__annotations__))
    recipe, served = Recipe._from_dict(reply["recipe"]), (reply["state"], reply["version"], reply["reason"])
    return EngineReport(name, *served, recipe, tuple(reply["ranks"]), last, failed, reply["counts"])
