"""Gives a transformers model's tensors the arrangement of its checkpoint, where the two differ."""

from collections.abc import Iterable, Iterator

import torch

from qrefit._errors import QrefitError
from qrefit._manifest import Manifest
from qrefit._manifest.conversions import Rearrangement
from qrefit._storage import values_of
from qrefit._weights.names import unwrap_name


def as_stored(
    items: Iterable[tuple[str, torch.Tensor]], manifest: Manifest, *, borrowed: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """Passes all else on. A tensor waits for those that it is stored with, as a copy if it is `borrowed`."""
    rearranged = manifest.in_memory.rearranged
    waiting: dict[Rearrangement, dict[str, torch.Tensor]] = {}
    for name, tensor in items:
        if (found := rearranged.get(unwrap_name(name))) is None:
            yield name, tensor
            continue
        (rearrangement, own), tensor = found, values_of(tensor, name).detach()
        if tensor.shape != (shape := rearrangement.shapes[own]):
            raise QrefitError(
                f"{name} has shape {list(tensor.shape)}, but the model's is {list(shape)}. Give all of it."
            )
        tensors = waiting.setdefault(rearrangement, {})
        if own in tensors:
            raise QrefitError(f"{name} comes twice.")
        tensors[own] = tensor.clone() if borrowed else tensor
        if len(tensors) == len(rearrangement.shapes):
            yield from rearrangement.undo(waiting.pop(rearrangement)).items()
    for rearrangement, tensors in waiting.items():
        missing = next(name for name in rearrangement.shapes if name not in tensors)
        raise QrefitError(f"{missing} is missing from the weights. The checkpoint holds it with {next(iter(tensors))}.")
