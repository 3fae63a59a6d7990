"""The steps of a cold load, for one layer of an engine's model."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn

from qrefit._dialects import members
from qrefit._receiver.adapter import Adapter
from qrefit._receiver.blank import Blank, Seed
from qrefit._receiver.notices import Notices
from qrefit._receiver.plan import Plan
from qrefit._receiver.scope import ancestors, find_scopes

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
    notices: Notices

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


def find_sites(layers: Iterable[str], adapter: Adapter, blank: Blank, notices: Notices) -> dict[str, Site]:
    sites = {}
    for name, scope in find_scopes(layers, blank.modules).items():
        seeds = list(dict.fromkeys(seed for module in scope for seed in blank.seeds[module]))
        sites[name] = Site(name, adapter, blank, scope, seeds, notices)
    return sites
