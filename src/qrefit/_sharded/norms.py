"""Which of a checkpoint's norms are zero-centred: they multiply by one plus their weight, as Gemma's do."""

import functools
import inspect

import torch
from torch import nn

from qrefit._manifest import Manifest
from qrefit._manifest.architecture import UnknownArchitecture, meta_model


@functools.lru_cache(maxsize=4)
def zero_centred(manifest: Manifest) -> dict[int, bool | None]:
    """For each norm's weight, by its entry's index. No configuration tells, so transformers' modules are tried out."""
    try:
        modules = meta_model(manifest.config or {}).named_modules()
    except UnknownArchitecture:
        return {}
    found: dict[int, bool | None] = {}
    for path, module in modules:
        source = manifest.sources.get(f"{path}.weight")
        if source is not None and source.pieces and len(source.shape) == 1:
            found[source.pieces[0].entry] = _passes_values_at_zero(module, source.shape[0])
    # transformers has no draft. Its norms are taken to be like the model's last.
    last = found[max(found)] if found else None
    return found | {index: last for index, entry in enumerate(manifest.entries) if entry.is_draft}


def _passes_values_at_zero(norm: nn.Module, width: int) -> bool | None:
    """None for a norm that does not run on the CPU."""
    x = torch.arange(1, width + 1, dtype=torch.float32, device="cpu")[None]
    inputs = (x, x) if "gate" in inspect.signature(norm.forward).parameters else (x,)
    zeros = {name: x.new_zeros(each.shape) for name, each in norm.named_parameters()}
    try:
        return bool(torch.func.functional_call(norm, zeros, inputs).any())
    except Exception:  # A kernel of another package refuses in a way of its own.
        return None
