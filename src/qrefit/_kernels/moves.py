"""Many copies within a GPU's memory, in one launch. A layer has dozens, and most are quicker than their launch."""

from typing import NamedTuple

import torch

from qrefit._kernels.backends import has_triton
from qrefit._kernels.jobs import Repeat

_NARROW, _MANY = 8192, 1024  # Each row has a program to itself, which is wasteful for many narrow ones.


class Rows(NamedTuple):
    """Evenly spaced stretches of `width` bytes, on both sides of a copy."""

    number: int
    width: int
    source_step: int = 0
    target_step: int = 0


class Moves:
    """Copies that depend on none of the others. Their tensors must live until `launch`."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._moves: list[tuple[int, ...]] = []

    def add(self, target: torch.Tensor, source: torch.Tensor, rows: Rows, to: int = 0, at: int = 0) -> bool:
        """From `at` bytes into `source`, to `to` bytes into `target`. False if the caller has to make this copy."""
        device, (number, width, source_step, target_step) = target.device, rows
        if not has_triton(device) or source.device != device or self._device not in (None, device):
            return False
        at, to = at + source.data_ptr(), to + target.data_ptr()
        if (at | to | width | source_step | target_step) % 8 or (width < _NARROW and number > _MANY):
            return False
        self._device = device
        self._moves.append((at, to, *rows))
        return True

    def launch(self) -> Repeat | None:
        """Returns what repeats them, if there are any."""
        if self._device is None:
            return None
        from qrefit._kernels.gpu.moves import launch_moves

        return launch_moves(self._moves, self._device)
