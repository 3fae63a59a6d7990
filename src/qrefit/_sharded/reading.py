"""A rank's `weights` as named local shards. `_weights.named_tensors` would gather them."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from os import PathLike
from typing import Any

import torch
from torch import nn

from qrefit._errors import QrefitError
from qrefit._manifest import Manifest
from qrefit._qat.megatron import is_megatron
from qrefit._sharded.megatron import Stage
from qrefit._sharded.placement import Local, chunk, local_part
from qrefit._storage import values_of
from qrefit._weights.derived import is_sharded
from qrefit._weights.scales import OWNER, Handover, is_state
from qrefit._weights.tensors import _EXPECTED, _checked, _computed, model_of, walk
from qrefit._weights.ties import still_tied


class Reading:
    """A rank's weights as named local shards.

    Making one involves no other rank. It gives `handover` the activation scales, which must not renew them.
    """

    def __init__(self, handover: Handover, manifest: Manifest) -> None:
        weights = handover.weights
        self.found: list[tuple[str, Local]] = []
        self.derived: list[tuple[str, Any]] = []
        self.copied_bytes = 0
        self._stage = Stage(weights, manifest) if is_megatron(weights) else None
        if self._stage is not None:
            if (owner := self._stage.scales) is not None:
                handover.take(owner.state(), owner)
            return
        borrowed = not isinstance(weights, nn.Module | Sized)
        for name, tensor in map(_checked, self._pairs(handover)):
            if is_state(name):
                handover.take_tensor(local_part(name, tensor).tensor)
                continue
            local = local_part(name, tensor)
            if borrowed and not isinstance(tensor, nn.Parameter):
                # The ranks plan together once all have read to the end, and a stream may reuse its buffer by then.
                local = local._replace(tensor=values_of(local.tensor, name).clone())
                self.copied_bytes += local.tensor.nbytes
            self.found.append((name, local))

    def _pairs(self, handover: Handover) -> Iterator[Any]:
        weights = handover.weights
        if isinstance(weights, nn.Module):
            if (owner := getattr(model_of(weights), OWNER, None)) is not None:
                handover.take(owner.state(), owner)
            for name, value in walk(weights, "", []):
                if not isinstance(value, torch.Tensor):
                    self.derived.append((name, value))
                elif owner is None or not is_state(name):
                    yield name, value
        elif isinstance(weights, str | bytes | PathLike | torch.Tensor) or not isinstance(weights, Iterable):
            raise QrefitError(f"{_EXPECTED}, not a {type(weights).__name__}.")
        else:
            yield from weights.items() if isinstance(weights, Mapping) else weights

    def derive(self, prefix: str, make: Any) -> None:
        """Merges one adapted or parametrized module, which gathers it from its mesh, and keeps this rank's rows."""
        mesh = next((each.device_mesh for each in make.args[0].parameters() if is_sharded(each)), None)
        for name, tensor in _computed([(prefix, make)]):
            local = Local(values_of(tensor, name).detach(), tensor.shape)
            if mesh is not None and tensor.ndim:
                ranks = mesh.mesh.flatten().tolist()
                start, stop = chunk(len(tensor), len(ranks), ranks.index(mesh.get_rank()))
                spans = [(start, stop), *((0, size) for size in tensor.shape[1:])]
                kept = tuple((span,) if span[0] < span[1] else () for span in spans)
                local = Local(local.tensor[start:stop].clone(), tensor.shape, kept)
            self.found.append((name, local))

    def check(self, ties: Mapping[str, str]) -> None:
        """Completes `found`. Call it once all ranks have read without error, since Megatron's may communicate."""
        if self._stage is not None:
            self.found = self._stage.read()
        if self.derived:
            warnings.warn(
                "Modules with adapters or parametrizations are merged before they are quantized: each is gathered in "
                "full precision, and every rank keeps its share of the results until the sync ends.",
                stacklevel=2,
            )
        # Only now, since a stream may have freed a parameter after it gave it.
        self.found = [(name, local._replace(tensor=values_of(local.tensor, name))) for name, local in self.found]
        alike: dict[object, list[tuple[str, torch.Tensor]]] = {}
        for name, local in self.found:
            if name in ties:
                alike.setdefault(local.spans, []).append((name, local.tensor))
        for pairs in alike.values():
            list(still_tied(pairs, ties))
