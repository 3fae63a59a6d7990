"""Rebuilds one layer: load, post-process, and fold the result into the storage that the engine already uses."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from qrefit._errors import SyncError
from qrefit._kernels.gather import gather_into
from qrefit._kernels.gather_table import Gather
from qrefit._plan.boxes import Need
from qrefit._receiver.blank import Seed
from qrefit._receiver.census import (
    Census,
    Path,
    address,
    bits,
    dotted,
    fetch,
    has_bytes,
    layout,
    same,
    take_census,
    view,
    whole,
)
from qrefit._receiver.site import Compact, Image, Launched, Plan, Site, Staging


def check_fit(rebuilt: Mapping[Path, torch.Tensor], live: Mapping[Path, torch.Tensor], paths: Iterable[Path]) -> None:
    """A captured graph holds addresses, shapes and strides, so a rebuild must reproduce all but the addresses."""
    forward: dict[int, tuple[int, int]] = {}
    backward: dict[int, int] = {}
    for path in paths:
        new, old = rebuilt.get(path), live.get(path)
        if new is None or old is None:
            cause = "is live, but rebuilding its layer does not make it" if new is None else "is rebuilt, but not live"
        elif layout(new) != layout(old):
            cause = f"is live with shape, dtype, stride and device {layout(old)}, but is rebuilt with {layout(new)}"
        else:
            place = address(old), old.data_ptr() - new.data_ptr()
            paired = forward.setdefault(address(new), place), backward.setdefault(address(old), address(new))
            if paired == (place, address(new)):
                continue
            cause = "shares its storage with other tensors after a rebuild than it does live"
        raise SyncError(f"{dotted(path)} {cause}. This back end cannot be refitted in place; choose another.")


def _is_view_as(found: Any, tensor: torch.Tensor) -> bool:
    if not isinstance(found, torch.Tensor) or found.layout != torch.strided or found.dtype != tensor.dtype:
        return False
    if found.data_ptr() != tensor.data_ptr():
        return False
    return (found.shape == tensor.shape and found.stride() == tensor.stride()) or layout(found) == layout(tensor)


class TapeView:
    """A view of one of the tape's storages. Not a tuple, which PyTorch's tree functions would take apart."""

    def __init__(self, number: int, tensor: torch.Tensor) -> None:
        self.number = number
        offset = int(tensor.storage_offset()) * tensor.element_size()
        self.geometry = tensor.dtype, offset, tuple(tensor.shape), tensor.stride()


def _bound(value: Any, storages: Mapping[int, torch.Tensor]) -> Any:
    """Arguments with their views made. PyTorch's tree functions take longer over that than the operation does."""
    if isinstance(value, TapeView):
        return view(storages[value.number], *value.geometry)
    if isinstance(value, dict):
        return {name: _bound(each, storages) for name, each in value.items()}
    return [_bound(each, storages) for each in value] if isinstance(value, tuple | list) else value


class TapeStep(NamedTuple):
    func: Any
    arguments: Any
    results: list[int]
    answer: Any  # A Python value that the operation returned, and on which the engine may have branched.


class Tape(NamedTuple):
    """Recorded PyTorch operations that can be played on other inputs."""

    steps: list[TapeStep]
    initial: dict[int, torch.Tensor]  # What the other storages that it writes held before.

    def play(self, inputs: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor] | None:
        """Every storage by its number, or None if the engine's code would have taken another branch."""
        storages = {number: storage.clone() for number, storage in (*self.initial.items(), *inputs.items())}
        for func, arguments, results, answer in self.steps:
            args, kwargs = _bound(arguments, storages)
            result = func(*args, **kwargs)
            if answer is not None and result != answer:
                return None
            tensors = filter(has_bytes, result if isinstance(result, tuple | list) else [result])
            storages.update(zip(results, map(whole, tensors), strict=True))
        return storages


@dataclass(frozen=True, slots=True)
class Shortcut:
    """A faster stand-in for one module's post-processing.

    Outputs are whole storages, each named by a path from the module.
    """

    gathers: dict[Path, tuple[int, Gather]]
    constants: dict[Path, torch.Tensor]
    tape: Tape
    tape_inputs: frozenset[int]
    tape_outputs: dict[Path, int]
    peaks: dict[int, int] = field(default_factory=dict)  # Inputs for which it holds only with this largest byte.

    def apply(self, loaded: Callable[[int], torch.Tensor], outputs: Mapping[Path, torch.Tensor]) -> bool:
        """False, with nothing written, if these weights need the engine's own code."""
        if any(int(loaded(index).max()) != peak for index, peak in self.peaks.items()):
            return False
        played = self.tape.play({index: loaded(index) for index in self.tape_inputs})
        if played is None:
            return False
        for path, (index, gather) in self.gathers.items():
            gather_into(outputs[path], loaded(index), gather)
        for path, number in self.tape_outputs.items():
            outputs[path].copy_(played[number])
        for path, constant in self.constants.items():
            outputs[path].copy_(constant)
        return True

    def gives(self, loaded: Callable[[int], torch.Tensor], expected: Mapping[Path, torch.Tensor]) -> bool:
        outputs = {path: torch.full_like(storage, 0xA5) for path, storage in expected.items()}
        return self.apply(loaded, outputs) and all(torch.equal(outputs[path], expected[path]) for path in expected)


@dataclass(frozen=True)
class Layer:
    """What was learned about rebuilding a layer."""

    site: Site
    plan: Plan
    needs: dict[int, Need]  # This rank's share of the layer's entries.
    compact: Compact
    affected: frozenset[str]  # Modules that the loader reaches, and their parents.
    busy: frozenset[str]  # Those of them that need more than the plan's copies.
    live: dict[Path, torch.Tensor]  # The tensors that a rebuild writes.
    constants: tuple[Path, ...]  # Numbers and flags that the rehearsal set,
    rehearsed: dict[Path, float | bool]  # and how it left all of them. Other weights may set more.
    in_place: dict[Seed, torch.Tensor]  # Blank storages that outlast post-processing, and so need no staging.
    unchanged: frozenset[Seed]  # Those of them that hold what no sync sends: tables, frozen weights.
    storages: list[torch.Tensor]  # All the bytes behind `live`.
    # For some busy modules, with the storages to write.
    shortcuts: dict[str, tuple[Shortcut, dict[Path, torch.Tensor]]]
    _launched: dict[object, Launched] = field(default_factory=dict, init=False)

    @functools.cached_property
    def addresses(self) -> set[int]:
        return set(map(address, self.storages))

    @functools.cached_property
    def _covered(self) -> set[Seed]:
        return {self.site.seeds[index] for index in self.plan.covered}

    @functools.cached_property
    def is_direct(self) -> bool:
        """Whether a rebuild is nothing but copies into live storage, in any order. It may then go entry by entry."""
        seeds, plan = self.site.seeds, self.plan
        copies = all(c.stack and c.storage in plan.covered and seeds[c.storage] in self.in_place for c in plan.copies)
        return copies and not self.busy and not plan.left and self.in_place.keys() <= self._covered | self.unchanged

    def is_current(self) -> bool:
        """False once anything else has rebound one of the live tensors, if only to another view of it."""
        modules = self.site.blank.modules
        return all(_is_view_as(fetch(modules[path[0]], path), tensor) for path, tensor in self.live.items())

    def refit(self, image: Image) -> None:
        """A direct layer also takes an image of only some of its entries."""
        site, plan, covered, stacks = self.site, self.plan, self._covered, self.site.stacks(image)
        if self.is_direct and not all(copy.stack in stacks for copy in plan.copies):
            plan = replace(plan, copies=tuple(copy for copy in plan.copies if copy.stack in stacks))
        staging = Staging(lambda seed: seed.allocate() if seed in covered else seed.fresh())
        staging.update(self.in_place)
        for seed in self.in_place.keys() - covered - self.unchanged:
            seed.fill(staging[seed])
        plan.run(stacks, lambda index: staging[site.seeds[index]], self.compact, self._launched)
        busy = set(self.busy)
        for name, (shortcut, outputs) in self.shortcuts.items():
            if shortcut.apply(lambda index: staging[site.seeds[index]], outputs):
                busy.remove(name)
            else:
                site.notices.add("These weights take {} through the engine's own, slower post-processing.", name)
        if busy:
            self._rebuild(busy, image, staging)

    def _rebuild(self, busy: set[str], image: Image, staging: Staging) -> None:
        site = self.site
        with site.staged(busy, staging):
            if self.plan.left:
                site.load(image, self.plan.left)
            site.post_process(busy)
            rebuilt = take_census(site.modules(busy))
        paths = [path for path in self.live if path[0] in busy]
        check_fit(rebuilt.tensors, self.live, paths)
        for path in self._changed_constants(rebuilt, busy):
            raise SyncError(
                f"{dotted(path)} would change to {rebuilt.constants.get(path)}, but it is a Python value, which "
                "captured graphs cannot follow. This back end cannot be refitted in place; choose another."
            )
        folds = {(self.live[path].data_ptr(), layout(self.live[path])): path for path in paths}
        for path in folds.values():
            if rebuilt.tensors[path].data_ptr() != self.live[path].data_ptr():
                bits(self.live[path]).copy_(bits(rebuilt.tensors[path]))

    def _changed_constants(self, rebuilt: Census, names: Collection[str]) -> list[Path]:
        paths = [path for path in self.constants if path[0] in names]
        paths += [path for path, value in rebuilt.constants.items() if value != self.rehearsed.get(path)]
        modules = self.site.blank.modules
        return [path for path in dict.fromkeys(paths) if rebuilt.constants.get(path) != fetch(modules[path[0]], path)]

    def differences(self, image: Image) -> list[str]:
        """Compares live storage with the engine's real loader and post-processing, taking no short cut."""
        site = self.site
        staging = Staging(lambda seed: self.in_place[seed].clone() if seed in self.unchanged else seed.fresh())
        with site.staged(self.affected, staging):
            site.load(image)
            site.post_process(self.affected)
            cold = take_census(site.modules(self.affected))
        tensors = cold.tensors
        differing = [path for path, live in self.live.items() if path not in tensors or not same(tensors[path], live)]
        return [dotted(path) for path in differing + self._changed_constants(cold, self.affected)]
