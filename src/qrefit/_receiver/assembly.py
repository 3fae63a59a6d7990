"""Collects a rank's share of each layer from the runs that bring it, and fills in the scales that they leave out.

An entry's share is held *compact*: as an entry of its own, with the gaps between the needed spans closed.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from qrefit._errors import SyncError
from qrefit._manifest import Entry, Manifest
from qrefit._manifest.entry import DEFAULT_INPUT_SCALE, DRAFT
from qrefit._plan.boxes import (
    Box,
    Need,
    Parcel,
    Parts,
    Run,
    Share,
    box_bytes,
    box_views,
    copy_box,
    extent,
    members_box,
    overlaps,
    run_parts,
    whole_need,
)
from qrefit._receiver.census import view
from qrefit._weights.scales import KEEP
from qrefit._weights.stored_scales import StoredScales

# Trainers repeat their boxes at each sync. The limit is for one that does not.
_MAX_REMEMBERED = 1 << 16


class _Geometry(NamedTuple):
    """A view, apart from the memory that it is of."""

    dtype: torch.dtype
    offset: int  # In bytes.
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, start: int) -> "_Geometry":
        offset = int(tensor.storage_offset()) * tensor.element_size() - start
        return cls(tensor.dtype, offset, tuple(tensor.shape), tensor.stride())


class Cut(NamedTuple):
    """What a rank takes of one run."""

    pieces: tuple[tuple[Box, Box], ...]  # Each needed box, and the box for which the compact parts stand in its copy.
    boxes: np.ndarray  # The needed boxes again, as [boxes, dimensions, 2].
    volume: int
    nbytes: int
    moves: list[tuple[_Geometry, _Geometry]]  # The copies from the run to the compact form, once they were first made.


class Wanted:
    """A rank's need of an entry, and its compact form. Entries of one shape, format and need share one."""

    def __init__(self, entry: Entry, need: Need) -> None:
        self._entry, self.need = entry, need
        self.whole = members_box(entry, 0, entry.count)
        self.is_whole = need == whole_need(entry)
        # The run that is laid out as the compact form is, if there can be one.
        self.exact = tuple(spans[0] for spans in need) if all(len(spans) == 1 for spans in need) else None
        self.compact = tuple((0, sum(extent(spans))) for spans in need)
        self.volume = math.prod(extent(self.compact))
        self._cuts: dict[Box, Cut] = {}
        # Sequences of boxes that are known not to overlap. Each has a number, from that of all but its last box.
        self.sequences: dict[tuple[int | None, Box], int] = {}

    def cut(self, box: Box) -> Cut:
        if (found := self._cuts.get(box)) is None:
            if len(self._cuts) == _MAX_REMEMBERED:
                self._cuts.clear()
            boxes = [box] if self.is_whole else list(overlaps(box, self.need))
            found = self._cuts[box] = Cut(
                tuple((each, self._frame(each)) for each in boxes),
                np.array(boxes),
                sum(math.prod(extent(each)) for each in boxes),
                sum(box_bytes(self._entry, each) for each in boxes),
                [],
            )
        return found

    def _frame(self, box: Box) -> Box:
        """The compact box, moved on by all the gaps before `box`."""
        frame = []
        for (start, _), spans, size in zip(box, self.need, extent(self.compact), strict=True):
            gaps = start - sum(min(high, start) - low for low, high in spans if low < start)
            frame.append((gaps, gaps + size))
        return tuple(frame)

    def allocate(self, device: torch.device) -> torch.Tensor:
        """Uninitialized bytes for the compact form."""
        return torch.empty(box_bytes(self._entry, self.compact), dtype=torch.uint8, device=device)

    def parts(self, compact: torch.Tensor) -> Parts:
        return run_parts(self._entry, Run(0, self.compact, 0), compact)

    def take(self, run: Run, data: torch.Tensor, compact: torch.Tensor) -> None:
        """Copies what is needed of a run. Working out the views takes several times as long, so they are kept."""
        cut = self.cut(run.box)
        if not cut.moves:
            source, target = run_parts(self._entry, run, data), self.parts(compact)
            start = int(data.storage_offset()) + run.offset
            cut.moves[:] = [
                (_Geometry.of(new, start), _Geometry.of(old, 0))
                for piece, frame in cut.pieces
                for new, old in box_views(self._entry, source, run.box, piece, target, frame)
            ]
        for (dtype, offset, shape, stride), into in cut.moves:
            view(compact, *into).copy_(view(data, dtype, run.offset + offset, shape, stride))

    def spread(self, parts: Parts, whole: Parts) -> None:
        """Writes the need into `whole`, from compact or whole parts. Input scales are of all members already."""
        is_compact = parts["data"].shape != whole["data"].shape
        cropped = {name: part for name, part in parts.items() if name != "input_scale"}
        for piece, frame in self.cut(self.whole).pieces:
            copy_box(self._entry, cropped, frame if is_compact else self.whole, piece, whole, self.whole)
        if "input_scale" in parts:
            whole["input_scale"] = parts["input_scale"]


def wanted_of(entries: Sequence[Entry], share: Share) -> dict[int, Wanted]:
    kinds: dict[object, Wanted] = {}
    wanted = {}
    for index, need in share.items():
        entry = entries[index]
        kind = entry.count, entry.shape, entry.dtype, entry.format, need
        if kind not in kinds:
            kinds[kind] = Wanted(entry, need)
        wanted[index] = kinds[kind]
    return wanted


class Views:
    """The parts of runs that are read where they lie. Making them is a third of a plain rebuild's work on the host.

    A trainer puts the same runs in the same buffers at each sync. Those that an attempt has not used are let go at its
    end, since a view keeps its buffer open.
    """

    def __init__(self) -> None:
        self._last: dict[tuple[int, Run], Parts] = {}
        self._now: dict[tuple[int, Run], Parts] = {}

    def turn(self) -> None:
        self._last, self._now = self._now, {}

    def __call__(self, entry: Entry, run: Run, data: torch.Tensor) -> Parts:
        key = data.data_ptr(), run
        self._now[key] = self._last.get(key) or run_parts(entry, run, data)
        return dict(self._now[key])


class Assembly:
    """The account of what has arrived, and the staging of the layers that are still incomplete.

    A layer is complete when the boxes taken add up to its share. That is exact, since none may overlap another.
    Of a layer that is `piecewise`, each entry is handed on once it is complete, and so may need no staging.
    """

    def __init__(
        self,
        manifest: Manifest,
        wanted: dict[int, Wanted],
        device: torch.device,
        views: Callable[[Entry, Run, torch.Tensor], Parts] = run_parts,
        piecewise: Collection[str] = (),
    ) -> None:
        self._views, self._piecewise = views, piecewise
        self._entries, self._layers, self._wanted, self._device = manifest.entries, manifest.layers, wanted, device
        self._missing: dict[str, dict[int, int]] = {}  # By layer: the volume that each incomplete entry lacks.
        for index, each in wanted.items():
            self._missing.setdefault(self._entries[index].layer, {})[index] = each.volume
        self._taken: dict[int, list[np.ndarray]] = {}  # The boxes of incomplete entries,
        self._sequences: dict[int, int | None] = {}  # and their number in `Wanted.sequences`, if they have one.
        self._staged: dict[int, torch.Tensor] = {}  # Compact forms.
        self._lent: dict[int, Parts] = {}  # Views of the present call's parcels.
        self._has_draft = False
        self.nbytes = 0

    def admit(self, run: Run) -> bool:
        """Books a run, and says whether any of it is needed. Raises if that has come before."""
        index, entry = run.entry, self._entries[run.entry]
        if entry.frozen:
            raise SyncError(f"{entry.member_name(run.box[0][0])} was sent, but the recipe freezes it.")
        if index not in self._wanted or not (cut := self._wanted[index].cut(run.box)).pieces:
            return False
        missing = self._missing[entry.layer]
        self._has_draft |= entry.is_draft
        if index not in missing:
            raise SyncError(f"{entry.member_name(cut.pieces[0][0][0][0])} was sent twice.")
        if index in self._taken or cut.volume < missing[index]:
            self._book(index, run.box, cut.boxes)
        missing[index] -= cut.volume
        if not missing[index]:
            del missing[index]
            self._taken.pop(index, None)
        self.nbytes += cut.nbytes
        return True

    def _book(self, index: int, box: Box, boxes: np.ndarray) -> None:
        """Comparing each box with all before it takes seconds at a thousand sources, so no sync repeats that."""
        known, key = self._wanted[index].sequences, (self._sequences.get(index, 0), box)
        if key not in known and index in self._taken:
            taken = np.concatenate(self._taken[index])
            starts = np.maximum(taken[:, None, :, 0], boxes[:, :, 0])
            shared = (starts < np.minimum(taken[:, None, :, 1], boxes[:, :, 1])).all(2)
            if shared.any():
                raise SyncError(f"{self._entries[index].member_name(int(starts[shared][0, 0]))} was sent twice.")
        if key[0] is not None and len(known) < _MAX_REMEMBERED:
            known.setdefault(key, len(known) + 1)
        self._sequences[index] = known.get(key)
        self._taken.setdefault(index, []).append(boxes)

    def add(self, parcels: Iterable[Parcel]) -> Iterator[tuple[str, dict[int, Parts]]]:
        """Books all runs at once. The result copies them a layer at a time, and yields each complete layer's parts."""
        by_layer: dict[str, list[tuple[Run, torch.Tensor]]] = {}
        for runs, data in parcels:
            for run in runs:
                if self.admit(run):
                    by_layer.setdefault(self._entries[run.entry].layer, []).append((run, data))
        return self._assemble(by_layer)

    def _assemble(self, by_layer: dict[str, list[tuple[Run, torch.Tensor]]]) -> Iterator[tuple[str, dict[int, Parts]]]:
        for layer, runs in by_layer.items():
            missing = self._missing[layer]
            if layer in self._piecewise:
                ready = {run.entry for run, _ in runs}.difference(missing)
            else:
                ready = set() if missing else self._wanted.keys() & self._layers[layer]
            for run, data in runs:
                self._hold(run, data, lasting=run.entry not in ready)
            if ready:
                yield layer, {index: self._release(index) for index in sorted(ready)}

    def _hold(self, run: Run, data: torch.Tensor, *, lasting: bool) -> None:
        """A parcel's memory is reused after the call, so only what need not last can stay where it lies."""
        index, entry, wanted = run.entry, self._entries[run.entry], self._wanted[run.entry]
        usable = not lasting and data.device == self._device
        if usable and run.box in (wanted.whole, wanted.exact):
            self._lent[index] = self._views(entry, run, data)
        elif run.box == wanted.exact:
            stretch = data[run.offset : run.offset + wanted.cut(run.box).nbytes]
            self._staged[index] = stretch.to(self._device, copy=True, non_blocking=self._device.type == "cuda")
        else:
            if index not in self._staged:
                self._staged[index] = wanted.allocate(self._device)
            wanted.take(run, data, self._staged[index])

    def _release(self, index: int) -> Parts:
        parts = self._lent.pop(index, None) or self._wanted[index].parts(self._staged.pop(index))
        count, own = self._entries[index].count, parts.get("input_scale")
        if own is not None and len(own) < count:
            # A loader may read the scales of other ranks' experts too. A link sends one value for all members.
            parts["input_scale"], spans = own[:1].repeat(count), self._wanted[index].need[0]
            for span, scales in zip(spans, own.split(list(extent(spans))), strict=True):
                parts["input_scale"][slice(*span)] = scales
        return parts

    def incomplete(self) -> Iterator[str]:
        """The layers whose share has not all been booked. That of a draft may be left out."""
        return (layer for layer, missing in self._missing.items() if missing and (layer != DRAFT or self._has_draft))

    def require_complete(self, layers: Collection[str] | None = None) -> None:
        """Of these layers, or of all."""
        for layer in self.incomplete():
            if layers is None or layer in layers:
                raise SyncError(f"{self._first_missing(min(self._missing[layer]))} never arrived.")

    def _first_missing(self, index: int) -> str:
        entry, wanted = self._entries[index], self._wanted[index]
        volumes = [0] * entry.count
        for box in (box for boxes in self._taken.get(index, ()) for box in boxes.tolist()):
            for member in range(*box[0]):
                volumes[member] += math.prod(extent(box[1:]))
        needed = [member for span in wanted.need[0] for member in range(*span)]
        full = math.prod(extent(wanted.compact[1:]))
        member = next((member for member in needed if volumes[member] < full), needed[0])
        return ("Part of " if volumes[member] else "") + entry.member_name(member)


class KeptScales:
    """The NVFP4 activation scales that an engine keeps for as long as a trainer sends none of its own.

    They are the checkpoint's at first, then those of the last sync that had any. Live storage cannot give them back,
    since a back end may fuse or invert them, and sleep wipes it.
    """

    def __init__(self, manifest: Manifest, stored: StoredScales | None) -> None:
        self._entries = manifest.entries
        self._stored = stored.values if stored else {}
        self._in_use: dict[str, torch.Tensor] = {}
        self._before: dict[str, torch.Tensor] = {}

    def are_measured(self) -> bool:
        """Whether any differs from the default."""
        return any(bool((each != DEFAULT_INPUT_SCALE).any()) for each in (self._in_use or self._stored).values())

    def settle(self) -> None:
        """Makes the scales in use those that `roll_back` returns to."""
        self._before = dict(self._in_use)

    def roll_back(self) -> None:
        self._in_use = dict(self._before)

    def filled(self, layer: str, parts: Mapping[int, Parts], *, adopt: bool) -> Mapping[int, Parts]:
        """A layer's parts, with the scales in use wherever the trainer sent `KEEP`. With `adopt`, they are kept."""
        indices = sorted(index for index, arrays in parts.items() if "input_scale" in arrays)
        if not indices:
            return parts
        sent = torch.cat([parts[index]["input_scale"] for index in indices])
        kept = self._in_use.get(layer)
        if kept is None:
            kept = torch.cat([self._at_start(index) for index in indices]).to(sent.device)
        scales = torch.where(sent == KEEP, kept, sent)
        if adopt:
            self._in_use[layer] = scales
        # A loader may write to what it is given, and a copy plan reads it in words of up to 16 bytes.
        pieces = [piece.clone() for piece in scales.split([self._entries[index].count for index in indices])]
        filled = {index: {**parts[index], "input_scale": piece} for index, piece in zip(indices, pieces, strict=True)}
        return {**parts, **filled}

    def _at_start(self, index: int) -> torch.Tensor:
        entry = self._entries[index]
        if entry.name in self._stored:
            return self._stored[entry.name]
        return torch.full((entry.count,), DEFAULT_INPUT_SCALE, dtype=torch.float32, device="cpu")
