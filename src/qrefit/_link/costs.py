"""What each mode of a link costs in memory, beyond the weights themselves."""

from dataclasses import dataclass

from qrefit._link.channel import GPU_BUCKET_BYTES, HOST_BUCKET_BYTES
from qrefit._manifest import Manifest
from qrefit._manifest.image import ImageLayout
from qrefit._sender import Sender


@dataclass(frozen=True)
class Cost:
    """Bytes between syncs and at a sync's peak, on a GPU, with the default buckets and an engine of one rank."""

    mode: str
    trainer_bytes: int
    trainer_peak_bytes: int
    engine_bytes: int
    engine_peak_bytes: int


def memory_costs(manifest: Manifest) -> list[Cost]:
    """A delta's peak is that of a sync that has to send everything, and keeps what it overwrites."""
    layout, sender = ImageLayout(manifest), Sender(manifest)
    image, staging = layout.nbytes, 2 * max(map(len, layout.layers.values()), default=0)
    bucket, chunks = sender.buffer_size(GPU_BUCKET_BYTES), 2 * sender.buffer_size(HOST_BUCKET_BYTES)
    return [
        Cost("rollback", 2 * bucket, 2 * bucket, 0, image + staging),
        Cost("block", 2 * bucket, 2 * bucket, 0, staging),
        Cost("staged", chunks, chunks + image + bucket, image, 2 * image + staging),
        Cost("delta", chunks + image, chunks + image + bucket, image, 2 * image + staging),
    ]
