"""What each mode of a link costs in memory, beyond the weights themselves."""

from dataclasses import dataclass

from qrefit._link.outlet import GPU_BUCKET_BYTES, MAX_DELTA_ROUND_BYTES
from qrefit._manifest import Manifest
from qrefit._sender import Sender
from qrefit._transport.memory import with_room


@dataclass(frozen=True)
class Cost:
    """Bytes between syncs and at a sync's peak, with the default buckets and one rank on each side, on one GPU."""

    mode: str
    trainer_bytes: int
    trainer_peak_bytes: int
    engine_bytes: int
    engine_peak_bytes: int


def memory_costs(manifest: Manifest) -> list[Cost]:
    """A delta's peak is that of a sync that has to send everything, and keeps what it overwrites."""
    sender = Sender(manifest)
    layers = ([manifest.entries[index] for index in indices] for indices in manifest.layers.values())
    staging = 2 * max((sum(entry.nbytes() for entry in layer if not entry.frozen) for layer in layers), default=0)
    image, bucket = sender.nbytes, sender.buffer_size(GPU_BUCKET_BYTES)
    # A lane reads buckets where they are. It copies an image's rounds, into two buffers that it keeps.
    lane, delta_lane = (
        2 * with_room(max((size for _, size in sender.image_runs(each)), default=0))
        for each in (GPU_BUCKET_BYTES, MAX_DELTA_ROUND_BYTES)
    )
    return [
        Cost("rollback", 2 * bucket, 2 * bucket, 0, image + staging),
        Cost("block", 2 * bucket, 2 * bucket, 0, staging),
        Cost("staged", lane, lane + image + bucket, image, 2 * image + staging),
        Cost("delta", delta_lane + image, delta_lane + image + bucket, image, 2 * image + staging),
    ]
