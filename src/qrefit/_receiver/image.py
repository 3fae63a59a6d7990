"""The engine's copy of the checkpoint image. An attempt changes it in place, and can be undone until it commits."""

import torch

from qrefit._kernels.changes import Changes
from qrefit._manifest.image import ImageLayout


class HeldImage:
    """An engine's copy of the image. Only one rank of each host writes it. The others read the same memory."""

    def __init__(self, layout: ImageLayout, storage: torch.Tensor) -> None:
        self.layout, self.bytes = layout, storage
        self._ends = torch.tensor([span.stop for span in layout.layers.values()], device=storage.device)
        self.open(keep=False)

    def open(self, *, keep: bool) -> None:
        """`keep` says whether what it holds now must stay recoverable."""
        self._keep, self._lost = keep, False
        self._undo: list[tuple[int, torch.Tensor | Changes]] = []
        self.changed: set[str] = set()

    def write(self, start: int, new: torch.Tensor) -> None:
        old, new = self.bytes[start : start + len(new)], new.to(self.bytes.device)
        for name, span in self.layout.layers.items():
            overlap = slice(max(span.start - start, 0), max(span.stop - start, 0))
            if name not in self.changed and len(new[overlap]) and not torch.equal(old[overlap], new[overlap]):
                self.changed.add(name)
        if self._keep:
            try:
                self._undo.append((start, old.clone()))
            except torch.OutOfMemoryError:
                self._undo.append((start, old.cpu()))
        self._lost = not self._keep
        old.copy_(new)

    def apply(self, start: int, changes: Changes) -> None:
        positions, steps = changes = Changes(*(each.to(self.bytes.device) for each in changes))
        before_end = torch.searchsorted(positions.long(), self._ends - start).tolist()
        counts = zip(self.layout.layers, [0, *before_end], before_end, strict=False)
        self.changed.update(name for name, first, last in counts if last > first)
        values = self.bytes[start:][positions]
        # The old values and not the steps, so that undoing is right even if this is interrupted.
        self._undo.append((start, changes._replace(steps=values)))
        self.bytes[start:][positions] = values + steps

    def undo(self) -> bool:
        """Whether it now holds what it held at `open`."""
        for start, old in reversed(self._undo):
            if isinstance(old, Changes):
                self.bytes[start:][old.positions] = old.steps
            else:
                self.bytes[start : start + len(old)].copy_(old)
        self._undo = []
        return not self._lost
