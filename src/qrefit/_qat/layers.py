"""Forward passes for transformers' own modules: their class's, run on a view of them that has the engine's weights.

Nothing is put in a parameter's place, so whatever reads the module, at any time, gets master weights.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from qrefit._errors import QrefitError
from qrefit._qat.recompute import recomputing, would_be_kept
from qrefit._qat.weights import Weight

# These pass the down projection's input through a method of the module.
_OPEN_IMPLEMENTATIONS = ("grouped_mm", "batched_mm")


class _View:
    """A module with some attributes replaced."""

    def __init__(self, module: nn.Module, replaced: Mapping[str, Any]) -> None:
        self._viewed, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._viewed, name)


class QuantizedForward:
    """Has the `forward` for a module that multiplies its first argument by its `weight`."""

    def __init__(self, module: nn.Module, weights: Mapping[str, Weight]) -> None:
        self.module: Any = module
        self.weights = dict(weights)

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        x = args[0] if args else kwargs.pop("input" if "input" in kwargs else "hidden_states")
        if torch.is_autocast_enabled(x.device.type):
            # The engine rounds what has been cast already.
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if torch.compiler.is_compiling() or not would_be_kept():
            values = {name: weight.now(x.dtype) for name, weight in self.weights.items()}
            return self.compute(values, x, *args[1:], **kwargs)
        made = {name: weight.now_and_again(x.dtype) for name, weight in self.weights.items()}
        with recomputing(list(made.values())):
            return self.compute({name: value for name, (value, _) in made.items()}, x, *args[1:], **kwargs)

    def compute(self, values: dict[str, Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        x = self.weights["weight"].round_input(x)
        return type(self.module).forward(_View(self.module, values), x, *args, **kwargs)


class QuantizedExperts(QuantizedForward):
    """The same for stacked experts, which also round what goes into the down projection."""

    def compute(self, values: dict[str, Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        module = self.module
        up, between = ("gate_up_proj", "_apply_gate") if module.has_gate else ("up_proj", "act_fn")
        forward: Callable[..., torch.Tensor] = type(module).forward
        if up in self.weights:
            x = self.weights[up].round_input(x)
        down = self.weights.get("down_proj")
        if down is not None and down.activations:
            activate = getattr(module, between)
            values = {**values, between: lambda inner: down.round_input(activate(inner))}
            implementation = module.config._experts_implementation
            if implementation in (None, "eager"):
                forward = _expert_by_expert
            elif implementation not in _OPEN_IMPLEMENTATIONS:
                raise QrefitError(
                    f"The experts implementation {implementation!r} may hide the input of the down projection, which "
                    "QAT must round. Call model.set_experts_implementation('grouped_mm')."
                )
        return forward(_View(module, values), x, *args, **kwargs)


def _expert_by_expert(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The arithmetic of transformers' eager experts, whose own loop has no step at which to round."""
    up, activate = ("gate_up_proj", experts._apply_gate) if experts.has_gate else ("up_proj", experts.act_fn)
    ups, downs = getattr(experts, up).unbind(), experts.down_proj.unbind()
    total = torch.zeros_like(hidden_states)
    for expert in top_k_index.unique().tolist():
        ranks, tokens = torch.where(top_k_index.t() == expert)
        biases = [getattr(experts, f"{name}_bias")[expert] if experts.has_bias else None for name in (up, "down_proj")]
        inner = activate(F.linear(hidden_states[tokens], ups[expert], biases[0]))
        weighted = F.linear(inner, downs[expert], biases[1]) * top_k_weights[tokens, ranks, None]
        total.index_add_(0, tokens, weighted.to(total.dtype))
    return total
