"""An engine rank's image: the bytes of its share, as they came. An attempt can be undone until it commits."""

from collections.abc import Sequence

import numpy as np
import torch

from qrefit._errors import SyncError
from qrefit._kernels.changes import Changes
from qrefit._kernels.compare import digest
from qrefit._manifest.entry import Entry
from qrefit._plan.boxes import Parcel, Run, box_bytes


class HeldParcel:
    """A parcel that is kept and changed in place. `changed` has the layers that differ since `open`."""

    def __init__(self, entries: Sequence[Entry], runs: Sequence[Run], storage: torch.Tensor) -> None:
        self.runs, self.bytes = runs, storage
        self.spans: list[tuple[str, int, int]] = []  # Stretches of one layer each. Runs may come in any order.
        for index, box, offset in sorted(runs, key=lambda run: run.offset):
            layer, start, stop = entries[index].layer, offset, offset + box_bytes(entries[index], box)
            if self.spans and self.spans[-1][::2] == (layer, offset):
                start = self.spans.pop()[1]
            self.spans.append((layer, start, stop))
        self.open(keep=False)

    def open(self, *, keep: bool) -> None:
        """`keep` says whether what it holds now must stay recoverable."""
        self._keep, self._lost = keep, False
        self._undo: list[tuple[int, torch.Tensor | Changes]] = []
        self.changed: set[str] = set()

    def write(self, start: int, new: torch.Tensor) -> None:
        old, new = self.bytes[start : start + len(new)], new.to(self.bytes.device)
        for name, low, high in self.spans:
            overlap = slice(max(low - start, 0), max(high - start, 0))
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
        edges = (np.array([span[1:] for span in self.spans]) - start).clip(0, 2**31 - 1).astype(np.int32)
        found = torch.searchsorted(changes.positions, torch.from_numpy(edges).to(changes.positions.device))
        before = zip(self.spans, found.tolist(), strict=True)
        self.changed.update(name for (name, *_), (first, last) in before if last > first)
        positions, steps = (each.to(self.bytes.device) for each in changes)
        values = self.bytes[start:][positions]
        # The old values and not the steps, so that undoing is right even if this is interrupted.
        self._undo.append((start, Changes(positions, values)))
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


class ShareImage:
    """The parcels of a rank's share, each under its source and round. In host memory they are pinned for a GPU."""

    def __init__(self, entries: Sequence[Entry], device: torch.device, *, on_gpu: bool) -> None:
        self._entries, self.device = entries, device if on_gpu else torch.device("cpu")
        self._pinned = device.type == "cuda" and not on_gpu
        self._held: dict[tuple[int, int], HeldParcel] = {}
        self._new: dict[tuple[int, int], HeldParcel] = {}  # Those of the open attempt. Most are the same objects.
        self._damaged = False

    def parcels(self) -> list[Parcel]:
        return [Parcel(each.runs, each.bytes) for each in (self._new or self._held).values()]

    def changed(self) -> set[str]:
        return {layer for each in self._new.values() for layer in each.changed}

    def open(self, keep: bool) -> None:
        """Starts anew from what the last attempt has left."""
        self._held, self._new = self._new or self._held, {}
        for each in self._held.values():
            each.open(keep=keep)

    def stage(self, key: tuple[int, int], runs: Sequence[Run], new: torch.Tensor | Changes, expected: str) -> None:
        """Takes a parcel's bytes, or their changes. `expected` is the digest that it must then have."""
        held = self._held.get(key)
        if held is not None and held.runs == runs:
            held.apply(0, new) if isinstance(new, Changes) else held.write(0, new)
        elif isinstance(new, Changes):
            raise SyncError("A delta names another base than the engine's image.")
        else:
            storage = torch.empty(len(new), dtype=torch.uint8, device=self.device, pin_memory=self._pinned)
            held = HeldParcel(self._entries, runs, storage.copy_(new))
            held.changed = {name for name, *_ in held.spans}
        self._new[key] = held
        if digest(held.bytes) != expected:
            self._damaged = True  # The base itself may be what is wrong.
            raise SyncError("The engine's image does not have the trainer's digest. The next sync sends all of it.")

    def undo(self) -> bool:
        self._new = {}
        return all([each.undo() for each in self._held.values()]) and not self._damaged  # noqa: C419

    def close(self) -> None:
        self._held, self._new = {}, {}
