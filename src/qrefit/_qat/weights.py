"""One quantized parameter: where its master is, and how that becomes the engine's weight."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from qrefit._errors import QrefitError
from qrefit._formats import FORMATS
from qrefit._qat import adapters
from qrefit._qat.recompute import Recomputed
from qrefit._qat.rounding import Guess, round_input, round_lone_weight, round_weight, shared_amax
from qrefit._qat.scales import Site
from qrefit._storage import values_of


@dataclass(eq=False, repr=False)
class Weight:
    """The parameter is looked up at each use, since FSDP puts another in its place."""

    name: str
    module: nn.Module
    attribute: str
    # Where the module hangs, and so where PEFT puts its layers around it.
    parent: nn.Module
    key: str
    format: str
    rule: str
    dtype: torch.dtype
    shards: int
    input_rule: str | None  # None leaves activations alone.
    fusion: "Fusion"
    transposed: bool = False  # A stack of experts that holds inputs first.
    site: Site | None = None
    merges: bool = True  # If not, PEFT's layers add their product to this weight's, as they do without QAT.
    guess: Guess = field(default_factory=Guess)

    def wrappers(self) -> list[Any]:
        return adapters.adapters_around(self.parent._modules[self.key]) if self.merges else []

    def sources(self) -> tuple[torch.Tensor, list[adapters.Delta]]:
        """The master, and the adapters that are merged into it."""
        wrappers = self.wrappers()
        for layer in wrappers:
            if not hasattr(layer, adapters.BYPASSED):
                raise QrefitError(f"{self.name} got an adapter after enable_qat. Call enable_qat again.")
        master, deltas = getattr(self.module, self.attribute), adapters.deltas_of(wrappers, self.attribute)
        for tensor in (master, *adapters.factors(deltas)):
            if hasattr(tensor, "device_mesh"):
                raise QrefitError(
                    f"{self.name} or its adapter is sharded during the forward pass, and QAT needs it whole, with "
                    "the matrices that engines fuse it with. Apply fully_shard to decoder layers, not to their "
                    "projections, and use no tensor or expert parallelism."
                )
            if not torch.compiler.is_compiling() and not tensor.is_meta:
                values_of(tensor, self.name)  # Only for its error, which the kernels would give without the name.
        return master, deltas

    def rounded(
        self, deltas: list[adapters.Delta], dtype: torch.dtype, master: torch.Tensor, amax: torch.Tensor | None
    ) -> torch.Tensor:
        """The engine's weight, to multiply activations of `dtype`. `amax` is what `Fusion.amax` gives."""
        merged = adapters.merge(master, deltas)
        merged = merged.mT if self.transposed else merged
        if amax is None and FORMATS[self.format].has_global:
            value = round_lone_weight(merged, self.format, self.guess, self.dtype).to(dtype)
        else:
            value = round_weight(merged, self.format, self.rule, self.shards, amax, self.dtype).to(dtype)
        return value.mT if self.transposed else value

    def traced(self, dtype: torch.dtype) -> torch.Tensor:
        """The weight under `torch.compile`, which a checkpoint tells to make it again in the backward pass."""
        master, deltas = self.sources()
        return torch.utils.checkpoint.checkpoint(
            lambda *tensors: self.rounded(deltas, dtype, *tensors), master, self.fusion.amax(), use_reentrant=False
        )

    def made(self, dtype: torch.dtype, amax: torch.Tensor | None) -> tuple[torch.Tensor, Recomputed]:
        """The weight, and the way to make it again."""
        master, deltas = self.sources()
        value = self.rounded(deltas, dtype, master, amax)
        again = partial(self.rounded, deltas, dtype, master, self.guess.amax if amax is None else amax)
        return value, Recomputed(self.name, again, [master, *adapters.factors(deltas)])

    def round_input(self, x: torch.Tensor) -> torch.Tensor:
        return round_input(x, self.format, self.input_rule, self.site) if self.input_rule else x


@dataclass(eq=False, repr=False)
class Fusion:
    """Weights that an engine fuses. They multiply one input, and in NVFP4 have one global scale."""

    weights: list[Weight] = field(default_factory=list)
    _waiting: set[int] = field(default_factory=set)
    _shared: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {"weights": self.weights, "_waiting": set(), "_shared": None}

    def amax(self) -> torch.Tensor | None:
        """The largest magnitude of the weights that share a global scale, or None if none do."""
        first = self.weights[0]
        if len(self.weights) == 1 or not FORMATS[first.format].has_global:
            return None
        with torch.no_grad():
            return shared_amax([adapters.merge(*weight.sources()) for weight in self.weights], first.dtype)

    def share(self, weight: Weight, x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The rounded input and the `amax`. The first weight to get `x` makes them, and the others take them once."""
        if len(self.weights) == 1:
            return weight.round_input(x.to(dtype)), None
        circumstances = 0 if x.is_inference() else x._version, dtype, torch.is_grad_enabled()
        shared, waiting = self._shared, self._waiting
        if shared is None or id(weight) not in waiting or shared[0]() is not x or shared[1] != circumstances:
            shared = weakref.ref(x), circumstances, weight.round_input(x.to(dtype)), self.amax()
            waiting = set(map(id, self.weights))
        waiting.discard(id(weight))
        self._shared, self._waiting = shared if waiting else None, waiting
        return shared[2], shared[3]
