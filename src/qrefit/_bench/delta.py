"""What computing a delta costs, beside quantizing the same weights."""

import itertools
from dataclasses import dataclass, replace

import torch

from qrefit._bench.kernels import seconds_per_call
from qrefit._bench.model import Shape, usual_recipe
from qrefit._kernels.changes import Changes
from qrefit._kernels.compare import digest
from qrefit._link.deltas import can_pack, code
from qrefit._link.outlet import GPU_BUCKET_BYTES, HOST_BUCKET_BYTES, MAX_DELTA_ROUND_BYTES
from qrefit._manifest import Manifest
from qrefit._sender import Sender
from qrefit._sender.image import SenderImage

Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class DeltaResult:
    """What computing one delta cost."""

    quantize_seconds: float
    delta_seconds: float  # Beyond quantizing: compare, list the changes, update the image, and take its digest.
    coding_seconds: float  # On one thread: packing on a GPU, or else Zstandard.
    changed_share: float
    image_bytes: int
    coded_bytes: int


def after_one_step(before: Weights, rate: float) -> Weights:
    """BF16 weights after each of their masters has moved by `rate`, up or down."""
    after = {}
    for name, weight in before.items():
        after[name] = torch.empty_like(weight)
        for source, target in zip(weight.view(-1).split(1 << 24), after[name].view(-1).split(1 << 24), strict=True):
            # A float32 master lies anywhere in the interval that rounds to its BF16 value.
            master = source.float().view(torch.int32) + torch.randint_like(source, -32767, 32767, dtype=torch.int32)
            master = master.view(torch.float32).nan_to_num(0)
            target.copy_(master + rate * torch.randn_like(master).sign())
    return after


def one_step_apart(shape: Shape, device: torch.device, rate: float = 1e-6, distinct: int = 2) -> list[Weights]:
    """Weights before and after a simulated Adam step. To save memory, only `distinct` layers have their own tensors."""
    before = replace(shape, layers=min(distinct, shape.layers)).weights(device, stacked=True)
    return [shape.repeated(before), shape.repeated(after_one_step(before, rate))]


def measure_delta(shape: Shape, format: str, versions: list[Weights]) -> DeltaResult:
    device = next(iter(versions[0].values())).device
    manifest, turns = Manifest.resolve(shape.config(), usual_recipe(format)), itertools.cycle(versions)
    sender = Sender(manifest)
    size = sender.buffer_size(GPU_BUCKET_BYTES if device.type == "cuda" else HOST_BUCKET_BYTES)
    image = SenderImage(manifest.entries, sender.image_runs(min(size, MAX_DELTA_ROUND_BYTES)), device)
    buffers = itertools.repeat(torch.empty(size, dtype=torch.uint8, device=device))

    def update() -> list[tuple[Changes, int]]:
        image.open()
        for bucket in sender.buckets(next(turns), buffers, size):
            image.take(bucket)
        image.seal("a step")
        for parcel in image.rounds:
            digest(parcel.data)
        found = ((image.changes(number), len(parcel.data)) for number, parcel in enumerate(image.rounds))
        return [(changes, length) for changes, length in found if changes is not None]

    quantize = seconds_per_call(lambda: list(sender.buckets(versions[0], buffers, size)), device, 1)
    update()
    both = seconds_per_call(update, device, 1)
    rounds, packs = update(), can_pack(image)

    def coded_bytes() -> int:
        return sum(len(code(changes, length, packs=packs)[1]) for changes, length in rounds)

    coding, share = seconds_per_call(coded_bytes, device, 1), sum(len(each.steps) for each, _ in rounds) / image.nbytes
    return DeltaResult(quantize, both - quantize, coding, share, image.nbytes, coded_bytes())
