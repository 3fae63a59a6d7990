"""What one sync cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SyncReport:
    """The result of `Link.sync`. With several engines, each engine-side time is the slowest one's.

    Attributes:
        version: The version that the engine now serves.
        seconds: From the call to its return.
        pause_seconds: For how long the engine took no new requests, the wait for those in flight included.
        bytes_sent: The size of the buckets that an engine received.
        phases: Seconds by phase. The trainer's `quantize`, `wait` (for the engine) and `commit` add up to `seconds`.
            The engine's `begin`, `drain`, `transfer` and `rebuild` overlap with them.
        transport: How the buckets moved: `local`, `cuda`, `shm`, `bytes` or `broadcast`.
        rollback: Where the previous weights were kept: `gpu`, `host`, `image`, or None.
    """

    version: int
    seconds: float
    pause_seconds: float
    bytes_sent: int
    phases: dict[str, float]
    transport: str
    rollback: str | None
