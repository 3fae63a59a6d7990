"""One quantized parameter: where its master is, and how that becomes the engine's weight."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from qrefit._errors import QrefitError
from qrefit._qat import adapters
from qrefit._qat.recompute import Recomputed
from qrefit._qat.rounding import round_input, round_weight, weight_amax
from qrefit._qat.scales import Site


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
    activations: bool
    site: Site | None = None
    # All that share an NVFP4 global scale, this one included.
    fused: list["Weight"] = field(default_factory=list)

    def wrappers(self) -> list[Any]:
        return adapters.adapters_around(self.parent._modules[self.key])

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
        return master, deltas

    def amax(self) -> torch.Tensor | None:
        largest = None
        for weight in self.fused:
            with torch.no_grad():
                own = weight_amax(adapters.merge(*weight.sources()), weight.dtype)
            largest = own if largest is None else torch.maximum(largest, own)
        return largest

    def rounded(
        self, master: torch.Tensor, deltas: list[adapters.Delta], amax: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        """The engine's weight, to multiply activations of `dtype`."""
        return round_weight(adapters.merge(master, deltas), self.format, self.rule, self.shards, amax, self.dtype).to(
            dtype
        )

    def now(self, dtype: torch.dtype) -> torch.Tensor:
        master, deltas = self.sources()
        if torch.compiler.is_compiling() and torch.is_grad_enabled():
            # This tells the compiler to run the operator again in the backward pass.
            return torch.utils.checkpoint.checkpoint(
                lambda master, amax: self.rounded(master, deltas, amax, dtype), master, self.amax(), use_reentrant=False
            )
        return self.rounded(master, deltas, self.amax(), dtype)

    def now_and_again(self, dtype: torch.dtype) -> tuple[torch.Tensor, Recomputed]:
        master, deltas = self.sources()
        make = partial(self.rounded, master, deltas, self.amax(), dtype)
        return make(), Recomputed(self.name, make, [master, *adapters.factors(deltas)])

    def round_input(self, x: torch.Tensor) -> torch.Tensor:
        return round_input(x, self.format, self.rule, self.site) if self.activations else x
