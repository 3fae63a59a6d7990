"""Forward passes for transformers' own modules: their class's, run on a view of them that has the engine's weights.

Nothing is put in a parameter's place, so whatever reads the module, at any time, gets master weights.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from qrefit._errors import QrefitError
from qrefit._qat.recompute import recomputing, would_be_kept
from qrefit._qat.weights import Weight

# These pass the down projection's input through a method of the module. `auto` picks one of the others.
_OPEN_IMPLEMENTATIONS = ("grouped_mm", "batched_mm", "auto")


class _View:
    """A module with some attributes replaced."""

    def __init__(self, module: nn.Module, replaced: Mapping[str, Any]) -> None:
        self._viewed, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._viewed, name)


class QuantizedForward:
    """Has the `forward` for a module that multiplies its first argument by its parameter `first`."""

    def __init__(self, module: nn.Module, weights: Mapping[str, Weight], first: str = "weight") -> None:
        self.module: Any = module
        self.weights, self.first = dict(weights), first

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        x = args[0] if args else kwargs.pop("input" if "input" in kwargs else "hidden_states")
        # The engine rounds what has been cast already.
        dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        first = self.weights.get(self.first)
        if torch.compiler.is_compiling():
            x = x.to(dtype) if first is None else first.round_input(x.to(dtype))
            values = {name: weight.traced(dtype) for name, weight in self.weights.items()}
            return self.compute(values, x, *args[1:], **kwargs)
        x, amax = (x.to(dtype), None) if first is None else first.fusion.share(first, x, dtype)
        made = {name: weight.made(dtype, amax if weight is first else None) for name, weight in self.weights.items()}
        with recomputing(list(made.values())) if would_be_kept() else nullcontext():
            return self.compute({name: value for name, (value, _) in made.items()}, x, *args[1:], **kwargs)

    def compute(self, values: dict[str, Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return type(self.module).forward(_View(self.module, values), x, *args, **kwargs)


class QuantizedExperts(QuantizedForward):
    """The same for stacked experts, which also round what goes into the down projection."""

    def compute(self, values: dict[str, Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        module = self.module
        between = "_apply_gate" if module.has_gate else "act_fn"
        forward: Callable[..., torch.Tensor] = type(module).forward
        down = self.weights.get("down_proj")
        if down is not None and down.input_rule:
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


class QuantizedBatches(QuantizedForward):
    """The same for experts that each get all tokens."""

    def compute(self, values: dict[str, Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return in_batches(_View(self.module, values), x, self.weights["down_proj"].round_input)


def in_batches(experts: Any, x: torch.Tensor, round_inner: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The arithmetic of Llama 4's experts, whose own has no step at which to round."""
    gate, up = (x.view(experts.num_experts, -1, x.shape[-1]) @ experts.gate_up_proj).chunk(2, -1)
    return (round_inner(up * experts.act_fn(gate)) @ experts.down_proj).flatten(0, 1)


class Unfused(QuantizedForward):
    """A forward pass that keeps a module off its fused kernel.

    For a module that in training mode hands a child's master weight to a fused kernel, as Mamba's mixers do.

    It takes the path that it takes for serving, which calls the child. The children stay in their own mode.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, {})

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        training, self.module.training = self.module.training, False
        try:
            return type(self.module).forward(self.module, *args, **kwargs)
        finally:
            self.module.training = training


def _expert_by_expert(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The arithmetic of transformers' eager experts, whose own loop has no step at which to round."""
    up, activate = ("gate_up_proj", experts._apply_gate) if experts.has_gate else ("up_proj", experts.act_fn)
    stacks = getattr(experts, up), experts.down_proj
    ups, downs = ((stack.mT if experts.is_transposed else stack).unbind() for stack in stacks)
    total = torch.zeros_like(hidden_states)
    for expert in top_k_index.unique().tolist():
        ranks, tokens = torch.where(top_k_index.t() == expert)
        biases = [getattr(experts, f"{name}_bias")[expert] if experts.has_bias else None for name in (up, "down_proj")]
        inner = activate(F.linear(hidden_states[tokens], ups[expert], biases[0]))
        output = F.linear(inner, downs[expert], biases[1])
        if getattr(experts, "has_post_expert_norm", False):
            output = experts._apply_post_expert_norm(output, torch.full_like(tokens, expert))
        total.index_add_(0, tokens, (output * top_k_weights[tokens, ranks, None]).to(total.dtype))
    return total
