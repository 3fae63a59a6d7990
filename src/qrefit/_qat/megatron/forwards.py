"""Forward passes for Megatron's modules: their class's own, while the engine's weights hide the parameters.

Only attribute look-up is affected, and only during the call. `parameters()` and checkpoints have the masters.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from qrefit._qat.megatron import internals
from qrefit._qat.megatron.shards import Shard
from qrefit._qat.recompute import recomputing, would_be_kept
from qrefit._qat.rounding import round_input
from qrefit._qat.scales import Site


@dataclass(eq=False)
class Projection:
    """A shard, and how its input is rounded."""

    shard: Shard
    activations: bool
    site: Site | None = None

    def round_input(self, x: torch.Tensor) -> torch.Tensor:
        return round_input(x, self.shard.format.name, self.shard.input_rule, self.site) if self.activations else x

    @property
    def is_unfused(self) -> bool:
        """Whether the module's own forward pass has no place at which to round the input."""
        return self.activations and (self.shard.linear.normalizes or len(self.shard.runs) > 1)


class Forward(ABC):
    """Has the `forward` that stands in for a module's own."""

    def __init__(self, module: Any, projections: Sequence[Projection]) -> None:
        self.module, self.projections = module, list(projections)

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    @contextmanager
    def _weights(self, accumulates: bool) -> Iterator[dict[str, Any]]:
        made = {name: pair for each in self.projections for name, pair in each.shard.weights(accumulates).items()}
        recomputed = would_be_kept()
        with recomputing(list(made.values())) if recomputed else nullcontext():
            yield {name: weight for name, (weight, _) in made.items()}
        if recomputed and accumulates:
            # Transformer Engine keeps the object until the backward pass, only to find `main_grad` on it.
            for weight, _ in made.values():
                weight.data = weight.new_empty(0)

    def _own(self, replaced: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self.module)
        hidden = {name: attributes[name] for name in replaced if name in attributes}
        attributes.update(replaced)
        try:
            return type(self.module).forward(self.module, *args, **kwargs)
        finally:
            for name in replaced:
                del attributes[name]
            attributes.update(hidden)


class LinearForward(Forward):
    """A forward pass under QAT. For a linear, or a group of them, that multiplies its first argument."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.pop("input_" if "input_" in kwargs else "x")
        projection = self.projections[0]
        with self._weights(internals.accumulates_itself(projection.shard.linear)) as weights:
            return self._own(weights, projection.round_input(x), *args[1:], **kwargs)


class UnfusedForward(Forward):
    """A forward pass under QAT, in separate steps.

    For a column-parallel linear that normalizes its input first, or of which only some rows are quantized.
    """

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        projection = self.projections[0]
        linear, (lengths, flags) = projection.shard.linear, zip(*projection.shard.runs, strict=True)
        if linear.normalizes:
            x = internals.normalized(self.module, x)
        rounded, (added, returned) = projection.round_input(x), internals.biases(self.module)
        with self._weights(accumulates=False) as weights:
            if len(lengths) == 1:
                return internals.column_product(linear, rounded, weights["weight"], added), returned
            biases = [None] * len(lengths) if added is None else added.split(lengths)
            outputs = [
                internals.column_product(linear, rounded if flag else x, rows, bias)
                for flag, rows, bias in zip(flags, weights["weight"].split(lengths), biases, strict=True)
            ]
        return torch.cat(outputs, -1), returned


class ExpertsForward(Forward):
    """A forward pass under QAT.

    For the module that holds a rank's routed experts. Its projections are those whose weights it has itself.

    Megatron weights a token by its routing probability before the down projection, and engines do so after it. That
    matters once the projection's input is rounded.
    """

    def __init__(self, module: Any, projections: Sequence[Projection], activations: bool) -> None:
        super().__init__(module, projections)
        self.weights_last = activations and not module.config.moe_apply_probs_on_input

    def forward(self, x: torch.Tensor, counts: Any, probabilities: torch.Tensor, **kwargs: Any) -> Any:
        inner = torch.ones_like(probabilities) if self.weights_last else probabilities
        if self.projections:
            up, down = self.projections
            activate = getattr(self.module, internals.STACKED_ACTIVATION)
            between = {internals.STACKED_ACTIVATION: lambda *args: down.round_input(activate(*args))}
            with self._weights(accumulates=False) as weights:
                output, bias = self._own(weights | between, up.round_input(x), counts, inner, **kwargs)
        else:
            output, bias = self._own({}, x, counts, inner, **kwargs)
        if self.weights_last:
            output = (output * probabilities.unsqueeze(-1)).to(output.dtype)
        return output, bias
