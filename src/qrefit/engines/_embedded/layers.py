"""Makes transformers' own modules compute from packed weights.

A module keeps its forward pass. Its weight becomes a property that dequantizes, and what it multiplies is rounded
first. Nothing here reads a value on the host, so a CUDA graph can capture it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from qrefit._errors import RecipeError
from qrefit._manifest.architecture import runs_in_batches
from qrefit._qat.layers import in_batches
from qrefit.engines._embedded.packed import Packed


class Weight(NamedTuple):
    """Where one of the transformers model's parameters lies in a `Packed`."""

    packed: Packed
    members: slice
    shards: slice
    shape: torch.Size
    transposed: bool
    rows: tuple[int, int] | None = None  # Where it is only a part of a matrix.

    def dequantize(self, _: nn.Module) -> torch.Tensor:
        values = self.packed.dequantize(self.members, self.shards)
        values = values if self.rows is None else values[..., slice(*self.rows), :]
        return values.mT if self.transposed else values.view(self.shape)

    def round_input(self, x: torch.Tensor) -> torch.Tensor:
        return self.packed.method.round_input(x)


def compute_from(module: nn.Module, weights: Mapping[str, Weight]) -> None:
    """Replaces these parameters of the module."""
    kind = type(module)
    members: dict[str, Any] = {name: property(weight.dequantize) for name, weight in weights.items()}
    forward: Callable[..., torch.Tensor] = kind.forward
    if list(weights) == ["weight"]:
        first = weights["weight"]
    elif runs_in_batches(module):
        first, forward = weights["gate_up_proj"], partial(in_batches, round_inner=weights["down_proj"].round_input)
    elif hasattr(module, "_apply_gate") and "down_proj" in weights and len(weights) == 2:
        # transformers' default for experts, and unlike their own loop it has no branch on the routing.
        from transformers.integrations.moe import grouped_mm_experts_forward

        forward = grouped_mm_experts_forward
        first = weights["gate_up_proj" if module.has_gate else "up_proj"]
        between = "_apply_gate" if module.has_gate else "act_fn"
        activate = getattr(module, between)
        members[between] = property(lambda _: lambda x: weights["down_proj"].round_input(activate(x)))
    else:
        raise RecipeError(
            f"The embedded engine cannot run {kind.__name__} with quantized {', '.join(weights)}. "
            "Add these layers to the recipe's `ignore`."
        )

    def rounded_forward(self: nn.Module, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return forward(self, first.round_input(hidden_states), *args, **kwargs)

    for name in weights:
        delattr(module, name)
    module.__class__ = type(f"Quantized{kind.__name__}", (kind,), members | {"forward": rounded_forward})


def gather_from(module: nn.Module, name: str, holder: nn.Module, places: torch.Tensor) -> None:
    """Replaces a tensor of the module by the values at these places in the holder's, laid end to end."""
    delattr(module, name)
    gathered = property(lambda _: torch.cat([each.flatten() for each in holder.parameters()])[places])
    module.__class__ = type(type(module).__name__, (type(module),), {name: gathered})
