"""Finds which of an engine's tensors each part of a layer's entries *reaches*: its contents decide theirs.

The layer is loaded once, on staging and with random weights, while the loader's copies are traced. A part that was more
than copied, or that went through another thread, is loaded again with other values, and what then differs shows where
it went. Live storage is not written.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from qrefit._dialects import Dialect, members
from qrefit._dialects.dialect import is_whole
from qrefit._manifest import Entry
from qrefit._receiver.census import Path, address, bits, has_bytes, same, view
from qrefit._receiver.probe import probe_parts
from qrefit._receiver.site import Copy, Site, Staging
from qrefit._receiver.trace import Trace


@dataclass(frozen=True, slots=True)
class Sample:
    """Random contents for one part of an entry, as the dialect spells it. One member stands for them all, if it may."""

    entry: Entry
    part: str
    name: str
    stack: torch.Tensor


@dataclass(frozen=True, slots=True)
class Reach:
    """The engine's tensors that one sample went into."""

    sample: Sample
    targets: dict[Path, torch.dtype]
    copies: Sequence[Copy] = ()  # How it went there, if it was seen to be copied and nothing else.

    def taken(self, axis: int) -> torch.Tensor:
        """For each row (0) or column (1) of the part, whether the copies take any of it."""
        marks = torch.zeros_like(bits(self.sample.stack))
        for copy in self.copies:
            bits(view(marks, copy.source.dtype, copy.source.offset, copy.shape, copy.source.stride)).fill_(-1)
        return marks.any(0).any(1 - axis).bool()


@dataclass(frozen=True, slots=True)
class Slot:
    """A parameter of the blank layer."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    filled: bool
    has_loader: bool


def samples_of(entries: Sequence[Entry], dialect: Dialect, device: torch.device, level: float = 0) -> list[Sample]:
    return [
        Sample(entry, part, name, spelled.contiguous())
        for entry in entries
        for part, stack in probe_parts(_fewest(entry, dialect), device, level).items()
        for name, spelled in dialect.spell_part(entry, part, stack).items()
    ]


def _fewest(entry: Entry, dialect: Dialect) -> Entry:
    """With as few members as a loader takes at once."""
    nothing = {part.name: torch.empty(0, dtype=part.dtype, device="cpu") for part in entry.parts}
    return entry if is_whole(dialect.spell(entry, nothing)) else replace(entry, count=1)


class Survey:
    """The loads of one layer. They raise whatever the engine's loader raises.

    A `quick` survey gives each entry's members only up to the first that this rank takes, so that its time does not
    grow with the experts.
    """

    def __init__(self, site: Site, samples: Sequence[Sample], *, quick: bool = False) -> None:
        self._site, self._samples = site, samples
        # How many members of each entry the loader is given.
        self._counts = {} if quick else {sample.entry.name: sample.entry.count for sample in samples}
        staging = Staging()
        storages = [staging[seed] for seed in site.seeds]
        self._trace = Trace({sample.name: sample.stack for sample in samples}, storages)
        with site.staged(site.scope, staging):
            blank = self._held()
            loaders = {path: hasattr(tensor, "weight_loader") for path, tensor in self._parameters()}
            with self._trace:
                site.adapter.load(self._tensors(samples))
            self._loaded = self._held()
        index_of = {address(storage): index for index, storage in enumerate(storages)}
        self._indices = {path: index_of[address(t)] for path, t in blank.items() if address(t) in index_of}
        written = self._trace.propose().written

        def is_filled(path: Path) -> bool:
            if path not in self._loaded or address(self._loaded[path]) != address(blank[path]):
                return True  # The loader has put another tensor in its place.
            index = self._indices[path]
            return index in written or not torch.equal(storages[index], site.seeds[index].fresh())

        self.slots = {
            path: Slot(blank[path].dtype, tuple(blank[path].shape), is_filled(path), found)
            for path, found in loaders.items()
        }

    def _parameters(self) -> Iterator[tuple[Path, torch.Tensor]]:
        for name in self._site.scope:
            for key, parameter in self._site.blank.modules[name]._parameters.items():
                if parameter is not None and has_bytes(parameter):
                    yield (name, key), parameter

    def _held(self) -> dict[Path, torch.Tensor]:
        """The layer's parameters and buffers."""
        held = {path: parameter.data for path, parameter in self._parameters()}
        for name in self._site.scope:
            buffers = self._site.blank.modules[name]._buffers.items()
            held |= {(name, key): buffer for key, buffer in buffers if buffer is not None and has_bytes(buffer)}
        return held

    def _tensors(self, samples: Sequence[Sample]) -> Iterator[tuple[str, torch.Tensor]]:
        by_entry: dict[Entry, dict[str, torch.Tensor]] = {}
        for sample in samples:
            by_entry.setdefault(sample.entry, {})[sample.name] = sample.stack
        for entry, stacks in by_entry.items():
            for member in range(1 if is_whole(stacks) else self._counts.get(entry.name, entry.count)):
                yield from members(stacks, member)
                if entry.name not in self._counts and self._trace.plain_copies(next(iter(stacks))):
                    self._counts[entry.name] = member + 1
                    break
            self._counts.setdefault(entry.name, entry.count)

    def traced(self, sample: Sample) -> Reach | None:
        """None unless the part was seen to be copied into parameters or buffers, and to go nowhere else."""
        copies = self._trace.plain_copies(sample.name)
        storages = {copy.storage for copy in copies}
        targets = self._dtypes({path: index in storages for path, index in self._indices.items()})
        return Reach(sample, targets, copies) if targets else None

    def varied(self, other: Sample) -> Reach:
        """Loads the layer again, with these other contents for one part."""
        site = self._site
        samples = [other if sample.name == other.name else sample for sample in self._samples]
        with site.staged(site.scope, Staging()):
            site.adapter.load(self._tensors(samples))
            held = self._held()
        differs = {path: path in held and not same(held[path], tensor) for path, tensor in self._loaded.items()}
        return Reach(other, self._dtypes(differs))

    def _dtypes(self, chosen: Mapping[Path, bool]) -> dict[Path, torch.dtype]:
        return {path: tensor.dtype for path, tensor in self._loaded.items() if chosen.get(path)}
