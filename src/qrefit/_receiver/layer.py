"""Rebuilds one layer: load, post-process, and fold the result into the storage that the engine already uses."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn

from qrefit._dialects import members
from qrefit._errors import SyncError
from qrefit._receiver.adapter import Adapter
from qrefit._receiver.blank import Blank, Seed
from qrefit._receiver.census import Census, Path, dotted, fetch, has_bytes, take_census
from qrefit._receiver.plan import Plan
from qrefit._receiver.scope import ancestors
from qrefit._receiver.storage import address, bits, layout, same

# A layer's checkpoint tensors: for each entry, its names and their [members, ...] stacks.
Image = list[dict[str, torch.Tensor]]


class Staging(dict[Seed, torch.Tensor]):
    """The storage that stands in for each blank one, made when it is first needed."""

    def __init__(self, make: Callable[[Seed], torch.Tensor] = Seed.fresh) -> None:
        self._make = make

    def __missing__(self, seed: Seed) -> torch.Tensor:
        return self.setdefault(seed, self._make(seed))


@dataclass(frozen=True, slots=True)
class Site:
    """Where a layer lives in the engine, and the steps of a cold load there."""

    name: str
    adapter: Adapter
    blank: Blank
    scope: list[str]
    seeds: list[Seed]

    def modules(self, names: Collection[str]) -> dict[str, nn.Module]:
        return {name: self.blank.modules[name] for name in self.scope if name in names}

    def staged(self, names: Collection[str], staging: Staging) -> AbstractContextManager[None]:
        return self.blank.staged(names, staging.__getitem__, ancestors(self.scope[:1] + list(names)) - set(names))

    def stacks(self, image: Image) -> dict[str, torch.Tensor]:
        """Named from the layer down, so that one plan can serve every layer of a kind."""
        return {name.removeprefix(self.name): stack for stacks in image for name, stack in stacks.items()}

    def load(self, image: Image, only: Collection[str] | None = None) -> None:
        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for stacks in image:
                chosen = {n: t for n, t in stacks.items() if only is None or n.removeprefix(self.name) in only}
                yield from members(chosen) if chosen else ()

        self.adapter.load(tensors())

    def load_by(self, plan: Plan, image: Image, staging: Staging) -> None:
        plan.run(self.stacks(image), lambda index: staging[self.seeds[index]])
        if plan.left:
            self.load(image, plan.left)

    def post_process(self, names: Collection[str]) -> None:
        for module in self.modules(names).values():
            self.adapter.post_process(module)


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


@dataclass(frozen=True, slots=True)
class Layer:
    """What was learned about rebuilding a layer."""

    site: Site
    plan: Plan
    affected: frozenset[str]  # Modules that the loader reaches, and their parents.
    busy: frozenset[str]  # Those of them that need more than the plan's copies.
    live: dict[Path, torch.Tensor]  # The tensors that a rebuild writes.
    constants: tuple[Path, ...]  # Numbers and flags that a rebuild sets.
    in_place: dict[Seed, torch.Tensor]  # Blank storages that outlast post-processing, and so need no staging.
    unchanged: frozenset[Seed]  # Those of them that hold what no sync sends: tables, frozen weights.
    storages: list[torch.Tensor]  # All the bytes behind `live`.

    def is_current(self) -> bool:
        """False once anything else has rebound one of the live tensors."""
        modules = self.site.blank.modules
        now = ((fetch(modules[path[0]], path), tensor) for path, tensor in self.live.items())
        return all(has_bytes(found) and found.data_ptr() == tensor.data_ptr() for found, tensor in now)

    def refit(self, image: Image) -> None:
        site, plan = self.site, self.plan
        covered = {site.seeds[index] for index in plan.covered}
        staging = Staging(lambda seed: seed.allocate() if seed in covered else seed.fresh())
        staging.update(self.in_place)
        for seed in self.in_place.keys() - covered - self.unchanged:
            seed.fill(staging[seed])
        if not self.busy:
            site.load_by(plan, image, staging)
            return
        with site.staged(self.busy, staging):
            site.load_by(plan, image, staging)
            site.post_process(self.busy)
            rebuilt = take_census(site.modules(self.busy))
        paths = [path for path in self.live if path[0] in self.busy]
        check_fit(rebuilt.tensors, self.live, paths)
        self._check_constants(rebuilt)
        folds = {(self.live[path].data_ptr(), layout(self.live[path])): path for path in paths}
        for path in folds.values():
            if rebuilt.tensors[path].data_ptr() != self.live[path].data_ptr():
                bits(self.live[path]).copy_(bits(rebuilt.tensors[path]))

    def _changed_constants(self, rebuilt: Census) -> list[Path]:
        modules = self.site.blank.modules
        return [path for path in self.constants if rebuilt.constants.get(path) != fetch(modules[path[0]], path)]

    def _check_constants(self, rebuilt: Census) -> None:
        for path in self._changed_constants(rebuilt):
            raise SyncError(
                f"{dotted(path)} would change to {rebuilt.constants.get(path)}, but it is a Python value, which "
                "captured graphs cannot follow. This back end cannot be refitted in place; choose another."
            )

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
        return [dotted(path) for path in differing + self._changed_constants(cold)]
