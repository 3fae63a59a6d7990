"""How a sync ended, and what it cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from qrefit._errors import EngineStatus
from qrefit._link.replica import Replica

# The name that `connect` has for each kind of lane, slowest first.
_TRANSPORTS = {"bytes": "bytes", "gloo": "broadcast", "nccl": "broadcast"}
_TRANSPORTS |= {kind: kind for kind in ("nixl", "shm", "cuda", "local")}


@dataclass(frozen=True)
class SyncReport:
    """The result of `Link.sync`. With several engines, each engine-side time is the slowest one's.

    Attributes:
        version: The version that the engine now serves.
        seconds: From the call to its return.
        pause_seconds: For how long the engine took no new requests, the wait for those in flight included.
        bytes_sent: The size of the quantized weights that went to an engine, or of their deltas.
        phases: Seconds by phase. The trainer's `quantize`, `wait` (for the engine) and `commit` add up to `seconds`.
            The engine's `begin`, `drain`, `transfer` and `rebuild` overlap with them.
        transport: The slowest way by which weights moved: `local`, `cuda`, `shm`, `nixl`, `broadcast` or `bytes`.
        rollback: Where the previous weights were kept: `gpu`, `host`, `image`, or None.
        bytes_by_rank: What each engine rank received. The ranks of each engine follow those of the one before.
        lanes: For each pair of a trainer rank and an engine rank, counted so, what carried its bytes. The names are
            those of `transport`, but `broadcast` is `nccl` or `gloo`.
    """

    version: int
    seconds: float
    pause_seconds: float
    bytes_sent: int
    phases: dict[str, float]
    transport: str
    rollback: str | None
    bytes_by_rank: tuple[int, ...] = ()
    lanes: dict[tuple[int, int], str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended for the engines of one trainer rank. `refusal` tells of those that failed."""

    engines: tuple[EngineStatus, ...]
    report: SyncReport | None = None
    differing: set[str] = field(default_factory=set)
    refusal: str | None = None
    committed: bool = False  # Whether any of them has taken the weights.


def combined(reports: Sequence[SyncReport]) -> SyncReport:
    """One report on the engines of several."""
    received: list[int] = []
    lanes: dict[tuple[int, int], str] = {}
    for report in reports:
        lanes |= {(source, len(received) + rank): kind for (source, rank), kind in report.lanes.items()}
        received += report.bytes_by_rank
    kinds = set(lanes.values())
    return replace(
        max(reports, key=lambda report: report.seconds),
        pause_seconds=max(report.pause_seconds for report in reports),
        bytes_sent=max(report.bytes_sent for report in reports),
        transport=next((name for kind, name in _TRANSPORTS.items() if kind in kinds), "local"),
        bytes_by_rank=tuple(received),
        lanes=lanes,
    )


def report_of(
    replicas: Sequence[Replica],
    lanes: Sequence[dict[tuple[int, int], str]],
    seconds: float,
    waits: Mapping[str, float],
    nbytes: int,
    *,
    staged: bool,
) -> SyncReport:
    """On engines that have committed. `nbytes` is the size of all that the trainer's ranks quantized."""
    phases = {"quantize": seconds - sum(waits.values()), **waits}
    for phase in ("begin", "drain", "transfer", "rebuild"):
        phases[phase] = max(replica.seconds[phase] for replica in replicas)
    reports = []
    for replica, kinds in zip(replicas, lanes, strict=True):
        commit, received = replica.replies["commit"], tuple(replica.received)
        sent = min(nbytes, sum(received)) if staged else nbytes
        outcome = commit["committed"], seconds, commit["pause_seconds"], sent
        reports.append(SyncReport(*outcome, phases, "", replica.replies["begin"]["rollback"], received, kinds))
    return combined(reports)
