"""Keeps rounded weights out of what autograd saves. Together they would be a second copy of the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from qrefit._errors import QrefitError
from qrefit._qat.scales import in_backward


class Recomputed:
    """A weight that is made anew for the first of its uses in a backward pass, and dropped at the last."""

    def __init__(self, name: str, make: Callable[[], torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        self._name, self._make = name, make
        self._versions = [(source, source._version) for source in sources if not source.is_inference()]
        self._value: torch.Tensor | None = None
        self._left = 0
        self.uses = 0

    def get(self) -> torch.Tensor:
        if any(source._version != version for source, version in self._versions):
            raise QrefitError(f"{self._name} changed between the forward and the backward pass. Step after backward().")
        value = self._value
        if value is None:
            with torch.no_grad():
                value, self._left = self._make(), self.uses
        self._left -= 1
        self._value = value if self._left else None
        return value


def would_be_kept() -> bool:
    """Whether what is saved now stays until the backward pass.

    Checkpointing and offloading take it away through hooks of their own, which inner ones would switch off.
    """
    if not torch.is_grad_enabled() or in_backward():
        return False
    autograd: Any = torch._C._autograd
    return autograd._saved_tensors_hooks_is_enabled() and autograd._top_saved_tensors_default_hooks(False) is None


@contextmanager
def recomputing(weights: Sequence[tuple[torch.Tensor, Recomputed]]) -> Iterator[None]:
    """Within this, autograd saves any view of one of `weights` as the way to make it again."""
    by_address = {weight.untyped_storage().data_ptr(): recomputed for weight, recomputed in weights}

    def pack(tensor: torch.Tensor) -> tuple[Any, Any]:
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        recomputed = by_address.get(tensor.untyped_storage().data_ptr()) if plain else None
        if recomputed is None:
            return tensor.detach(), tensor._version
        recomputed.uses += 1
        return recomputed, (tensor.shape, tensor.stride(), tensor.storage_offset())

    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        yield
    # Every saved tensor keeps `pack` alive.
    by_address.clear()


def _unpack(packed: tuple[Any, Any]) -> torch.Tensor:
    saved, details = packed
    if isinstance(saved, Recomputed):
        return saved.get().as_strided(*details)
    # Under hooks, autograd leaves this check to them.
    if saved._version != details:
        raise RuntimeError("A tensor that the backward pass needs has been modified by an in-place operation.")
    return saved
