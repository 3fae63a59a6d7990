"""What an engine gives to the receiver, in each of its ranks."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import nn


class Adapter(Protocol):
    """The two steps of the engine's own cold load. The receiver repeats them, a layer at a time."""

    @property
    def model(self) -> nn.Module: ...

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Gives checkpoint tensors to the engine's loader, which finds the parameters anew at each call."""

    def post_process(self, module: nn.Module) -> None:
        """Turns this one module, not its children, from the loaded layout into the kernel's. Most need nothing."""
