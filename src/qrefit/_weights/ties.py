"""An engine keeps one tensor for a tied pair, so a change to only one of the two could never arrive."""

from collections.abc import Iterable, Iterator, Mapping

import torch

from qrefit._errors import QrefitError
from qrefit._storage import values_of
from qrefit._weights.names import unwrap_name

_SAMPLED_ROWS = 1024


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """A wrong shape, and NaN in both, have errors of their own. A master copy counts as what it rounds to."""
    if first.shape != second.shape or (first.device == second.device and first.is_set_to(second)):
        return False
    narrow, wide = sorted((first.detach(), second.detach()), key=torch.Tensor.element_size)
    wide = wide.to(narrow)
    return not (torch.equal(narrow, wide) or torch.allclose(narrow, wide, rtol=0, atol=0, equal_nan=True))


def still_tied(
    items: Iterable[tuple[str, torch.Tensor]], ties: Mapping[str, str], *, sampled: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """Passes `items` on. `ties` leads from copies to their origins. If tensors cannot be held, rows are `sampled`."""
    first: dict[str, tuple[str, torch.Tensor]] = {}
    origins = {**{origin: origin for origin in ties.values()}, **ties}
    for name, tensor in items:
        if origin := origins.get(unwrap_name(name)):
            kept = tensor = values_of(tensor, name)
            if sampled and tensor.ndim:
                kept = tensor.detach()[:: max(len(tensor) // _SAMPLED_ROWS, 1)].clone()
            other_name, other = first.setdefault(origin, (name, kept))
            if other is not kept and _differ(other, kept):
                raise QrefitError(
                    f"{name} and {other_name} are tied in the model's configuration, but have different values. Keep "
                    "them tied (in PEFT, ensure_weight_tying=True), or start both trainer and engine from a "
                    "checkpoint with tie_word_embeddings=false."
                )
        yield name, tensor
