"""What each mode of a link costs in memory, beyond the weights themselves."""

from dataclasses import dataclass

from qrefit._link.outlet import GPU_BUCKET_BYTES, HOST_BUCKET_BYTES
from qrefit._manifest import Manifest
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
    sender = Sender(manifest)
    layers = ([manifest.entries[index] for index in indices] for indices in manifest.layers.values())
    staging = 2 * max((sum(entry.nbytes() for entry in layer if not entry.frozen) for layer in layers), default=0)
    image, bucket = sender.nbytes, sender.buffer_size(GPU_BUCKET_BYTES)
    chunks = 2 * sender.buffer_size(HOST_BUCKET_BYTES)
    return [
        Cost("rollback", 2 * bucket, 2 * bucket, 0, image + staging),
        Cost("block", 2 * bucket, 2 * bucket, 0, staging),
        Cost("staged", chunks, chunks + image + bucket, image, 2 * image + staging),
        Cost("delta", chunks + image, chunks + image + bucket, image, 2 * image + staging),
    ]
