"""Checks a trainer's tensors against the manifest, and sorts them into runs that can be quantized together."""

import difflib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch

from qrefit._errors import QrefitError
from qrefit._manifest import Manifest
from qrefit._manifest.entry import Entry
from qrefit._storage import PLAIN, all_ordinary, values_of
from qrefit._weights import NamedTensors, unwrap_name
from qrefit._weights.rearranged import as_stored
from qrefit._weights.ties import still_tied

# A borrowed tensor of this size is quantized at once. For a smaller one, a copy costs less than a launch.
_LARGE = 16 << 20
_OPEN_LAYERS = 4
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SENT: Any = object()
_dtype, _device = attrgetter("dtype"), attrgetter("device")


class Members(NamedTuple):
    """Members of one entry, from `first` on: a stack with any strides, or a list of contiguous tensors."""

    entry: int
    first: int
    sources: torch.Tensor | list[torch.Tensor]


class Index:
    """What every sync needs to know about a manifest, worked out once."""

    def __init__(self, manifest: Manifest, with_frozen: bool) -> None:
        entries = manifest.entries
        self.manifest, self.with_frozen = manifest, with_frozen
        self.wanted = [with_frozen or not entry.frozen for entry in entries]
        self.plain = {
            name: (shape, pieces[0].entry, pieces[0].first)
            for name, (shape, pieces) in manifest.sources.items()
            if len(pieces) == 1 and self.wanted[pieces[0].entry] and shape == entries[pieces[0].entry].shape
        }
        # Entries that share a global scale leave together. All others are groups of one.
        groups: dict[object, list[int]] = {}
        for index, entry in enumerate(entries):
            shares = entry.group is not None and entry.has_global
            if self.wanted[index]:
                groups.setdefault(entry.group if shares else index, []).append(index)
        self.groups: dict[str, list[list[int]]] = {}
        for group in groups.values():
            self.groups.setdefault(entries[group[0]].layer, []).append(group)
        # For each entry with global scales, where its group's magnitudes begin among the encoder's.
        self.slots: dict[int, int] = {}
        self.slot_count = 0
        for group in groups.values():
            if entries[group[0]].has_global:
                self.slots |= dict.fromkeys(group, self.slot_count)
                self.slot_count += entries[group[0]].count
        self.nbytes = {
            layer: sum(entries[index].nbytes() for group in groups for index in group)
            for layer, groups in self.groups.items()
        }
        self.members = {
            layer: sum(entries[index].count for group in groups for index in group)
            for layer, groups in self.groups.items()
        }


def _check_kind(entry: Entry, first: int, tensor: torch.Tensor) -> None:
    if tensor.dtype not in (_FLOATS if entry.dtype.is_floating_point else (entry.dtype,)):
        name = entry.member_name(first)
        raise QrefitError(f"{name} is {tensor.dtype}, but the model computes in {entry.dtype}. Send it unquantized.")


def _checked(entry: Entry, member: int, tensor: torch.Tensor) -> torch.Tensor:
    _check_kind(entry, member, tensor)
    return values_of(tensor, entry.member_name(member))


def _is_one_run(tensors: list[torch.Tensor]) -> bool:
    """Whether one launch can read these plain tensors of one shape where they lie."""
    alike = len(tensors) == 1 or len(set(map(_dtype, tensors))) == 1 == len(set(map(_device, tensors)))
    return alike and all_ordinary(tensors)


def _misshapen(name: str, tensor: torch.Tensor, shape: torch.Size) -> QrefitError:
    advice = "Give the whole tensor, of the same model."
    if tensor.ndim == 3 and tensor.mT.shape == shape:
        advice = (
            "Its experts are transposed. Load the model with transformers and give that, or a folder that it saves."
        )
    return QrefitError(f"{name} has shape {list(tensor.shape)}, but the model's is {list(shape)}. {advice}")


def is_resident(named: NamedTensors) -> bool:
    """Whether all the tensors are there at once, and stay."""
    return isinstance(named.items, Sized) and not named.borrowed


def arranged(named: NamedTensors, manifest: Manifest) -> NamedTensors:
    """The tensors as the model's checkpoint has them. Raises, as they are read, if tied ones differ."""
    items = named.items
    if manifest.ties:
        items = still_tied(items, manifest.ties, sampled=named.borrowed)
    if manifest.in_memory.rearranged:
        items = as_stored(items, manifest, borrowed=named.borrowed)
    return named._replace(items=list(items) if is_resident(named) and items is not named.items else items)


class Collector:
    """One pass over one set of weights, which have been `arranged`."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._entries = index.manifest.entries
        self._slots: list[list[Any]] = [[None] * entry.count for entry in self._entries]
        self._stacks: dict[int, torch.Tensor] = {}

    def batches(self, named: NamedTensors, budget: int) -> Iterator[list[Members]]:
        """Runs, a layer at a time. A stream's tensors may change or be freed once the next batch is asked for."""
        if is_resident(named):
            self._take(named.items)
            wanted = self._require_all()
            whole = self._check_all(wanted)
            for groups in self._index.groups.values():
                indices = (index for group in groups for index in group if wanted[index])
                yield [run for index in indices for run in self._all_of(index, index in whole)]
        else:
            yield from self._stream(named, budget)
            self._require_all()

    def _stream(self, named: NamedTensors, budget: int) -> Iterator[list[Members]]:
        missing, held, warned = dict(self._index.members), 0, False
        open_layers: dict[str, None] = {}
        for name, tensor in named.items:
            taken = self._take_any(name, tensor, copy_below=_LARGE if named.borrowed else 0)
            for index, members in taken:
                missing[self._entries[index].layer] -= len(members)
                open_layers[self._entries[index].layer] = None
            if not taken:
                continue
            size = tensor.numel() * tensor.itemsize
            held, large = held + size, size >= _LARGE
            layer = self._entries[taken[0][0]].layer
            for due in list(open_layers) if held >= budget else [layer] if large or not missing[layer] else []:
                yield self._ready(due)
                held = 0
                if not missing[due]:
                    del open_layers[due]
            if large and named.borrowed:
                self._keep_copies(taken)
            if len(open_layers) > _OPEN_LAYERS and not warned:
                warned = True
                warnings.warn(
                    "The weights do not come layer by layer, so incomplete layers are held in memory. "
                    "Send them in the model's order, or as a mapping.",
                    stacklevel=2,
                )

    def _keep_copies(self, taken: list[tuple[int, range]]) -> None:
        for index, members in taken:
            if index in self._stacks:
                self._stacks[index] = self._stacks[index].detach().clone()
            elif (waiting := self._slots[index][members[0]]) is not _SENT:
                self._slots[index][members[0]] = waiting.detach().clone()

    def _take(self, items: Iterable[tuple[str, torch.Tensor]]) -> None:
        """The hot loop: an MoE has tens of thousands of tensors."""
        plain, slots = self._index.plain.get, self._slots
        for name, tensor in items:
            known = plain(name)
            if known is not None and type(tensor) in PLAIN:
                shape, index, member = known
                try:
                    if slots[index][member] is None and tensor.shape == shape:
                        slots[index][member] = tensor
                        continue
                except RuntimeError:  # A nested tensor has no shape.
                    pass
            self._take_any(name, tensor)

    def _take_any(self, name: str, tensor: torch.Tensor, copy_below: int = 0) -> list[tuple[int, range]]:
        """Puts a tensor in its slots, or a copy of it if it has fewer bytes than `copy_below`."""
        manifest = self._index.manifest
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise QrefitError(f"{name!r} comes with a {type(tensor).__name__}. Send (name, tensor) pairs.")
        known = name if name in manifest.sources else unwrap_name(name)
        source = manifest.source_of(known, torch.Size() if tensor.is_nested else tensor.shape)
        if source is None:
            if manifest.is_extra(name) or manifest.is_extra(unwrap_name(name)):
                return []
            close = difflib.get_close_matches(name, [entry.member_name(0) for entry in self._entries], 1, 0.85)
            hint = f"Did you mean {close[0]}?" if close else "Check that both sides hold the same model."
            raise QrefitError(f"{name} is not a tensor of this model. {hint}")
        pieces = [piece for piece in source.pieces if self._index.wanted[piece.entry]]
        if pieces:
            tensor = values_of(tensor, name)
            if tensor.nbytes < copy_below:
                tensor = tensor.detach().clone()
        if tensor.shape != source.shape:
            raise _misshapen(name, tensor, source.shape)
        taken = []
        for piece in pieces:
            entry, slots, cut = self._entries[piece.entry], self._slots[piece.entry], piece.cut(tensor)
            members = range(piece.first, piece.first + piece.count)
            if any(earlier := list(map(is_not, slots[members.start : members.stop], itertools.repeat(None)))):
                twice = entry.member_name(members[earlier.index(True)])
                raise QrefitError(f"{twice} comes twice, the second time as {name}.")
            if cut.dim() > len(entry.shape):
                self._stacks[piece.entry] = cut
                slots[:] = [True] * entry.count
            else:
                slots[piece.first] = cut
            taken.append((piece.entry, members))
        return taken

    def _present(self, index: int) -> Sequence[bool]:
        return [slot is not None and slot is not _SENT for slot in self._slots[index]]

    def _ready(self, layer: str) -> list[Members]:
        runs: list[Members] = []
        for group in self._index.groups[layer]:
            present = [self._present(index) for index in group]
            start = 0
            for ready, members in itertools.groupby(present[0] if len(group) == 1 else map(all, zip(*present))):  # noqa: B905
                stop = start + len(list(members))
                for index in group if ready else ():
                    runs += self._release(index, start, stop)
                start = stop
        return runs

    def _release(self, index: int, start: int, stop: int) -> list[Members]:
        entry, slots = self._entries[index], self._slots[index]
        tensors, slots[start:stop] = slots[start:stop], [_SENT] * (stop - start)
        if index in self._stacks:
            stack = self._stacks[index] if True in slots else self._stacks.pop(index)
            return [Members(index, start, _checked(entry, start, stack).detach()[start:stop])]
        if _is_one_run(tensors):
            _check_kind(entry, start, tensors[0])
            return [Members(index, start, tensors)]
        members = enumerate(tensors, start)
        return [Members(index, at, [_checked(entry, at, tensor).detach().contiguous()]) for at, tensor in members]

    def _check_all(self, wanted: list[bool]) -> set[int]:
        """Before the first bucket pauses the engine. Returns the entries whose members make one run."""
        whole = set()
        for index in itertools.compress(range(len(self._entries)), wanted):
            entry, tensors = self._entries[index], self._slots[index]
            if index in self._stacks:
                _check_kind(entry, 0, self._stacks[index])
            elif _is_one_run(tensors):
                _check_kind(entry, 0, tensors[0])
                whole.add(index)
            else:
                tensors[:] = [_checked(entry, member, tensor) for member, tensor in enumerate(tensors)]
        return whole

    def _all_of(self, index: int, one_run: bool) -> list[Members]:
        if index in self._stacks:
            return [Members(index, 0, self._stacks[index].detach())]
        if one_run:
            return [Members(index, 0, self._slots[index])]
        return self._release(index, 0, self._entries[index].count)

    def _require_all(self) -> list[bool]:
        """Returns which entries this pass sends."""
        wanted, own = self._index.wanted, len(self._index.manifest.own)
        if all(slot is None for slots in self._slots[own:] for slot in slots):
            wanted = wanted[:own] + [False] * len(wanted[own:])
        missing = [
            (entry, entry.member_name(member))
            for entry, slots, is_wanted in zip(self._entries, self._slots, wanted, strict=True)
            if is_wanted and not all(map(is_not, slots, itertools.repeat(None)))
            for member, slot in enumerate(slots)
            if slot is None
        ]
        if missing:
            others = f" (and {len(missing) - 1} more, up to {missing[-1][1]})" if len(missing) > 1 else ""
            entry, name = missing[0]
            advice = entry.if_missing
            if self._index.with_frozen:
                advice = "A checkpoint needs every tensor of its configuration."
            raise QrefitError(f"{name} is missing from the weights{others}. {advice}")
        return wanted
