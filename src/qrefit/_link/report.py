"""What a sync cost."""

from dataclasses import dataclass, field

Lanes = dict[str, tuple[int, ...]]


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
        lanes: For each of those ranks, the trainer ranks that it pulled from, by what carried the bytes. The names are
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
    lanes: tuple[Lanes, ...] = field(default=(), repr=False)

    def _metrics(self) -> dict[str, float]:
        """What joins a training framework's own metrics, each under `qrefit/`."""
        return {
            "version": self.version,
            "sync_seconds": self.seconds,
            "pause_seconds": self.pause_seconds,
            "bytes_sent": self.bytes_sent,
        }
