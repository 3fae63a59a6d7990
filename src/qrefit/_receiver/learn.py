"""Learns how a layer is rebuilt, by rehearsing its cold load on random weights. Live storage is not written.

A short cut is taken only if it gave the same bytes as the engine's own loader and post-processing.
"""

import logging
import random
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from qrefit._dialects import Dialect
from qrefit._errors import RecipeError
from qrefit._manifest import Entry
from qrefit._plan.boxes import Parts
from qrefit._receiver.census import Path, address, dotted, take_census, whole
from qrefit._receiver.layer import Layer, Shortcut, check_fit
from qrefit._receiver.probe import probe_parts
from qrefit._receiver.rehearsal import (
    Rehearsal,
    busy_under,
    loaded_bytes,
    owners,
    plan_holds,
    rehearse,
    touched_in,
    trace_loader,
)
from qrefit._receiver.share import Shares
from qrefit._receiver.shortcut import MIN_OPERATIONS, propose_shortcut
from qrefit._receiver.site import Image, Plan, Site, Staging, ancestors

_log = logging.getLogger("qrefit")


def _outputs(name: str, rehearsal: Rehearsal, tensors: Mapping[Path, torch.Tensor]) -> dict[Path, torch.Tensor]:
    """The storages that a module's post-processing makes or changes, each under one path from the module."""
    paths = {
        address(rehearsal.result.tensors[path]): path
        for path in rehearsal.written
        if path[0] == name and (path not in rehearsal.survivors or rehearsal.survivors[path] in rehearsal.rewritten)
    }
    return {path[1:]: whole(tensors[path]) for path in paths.values()}


def _stands_alone(name: str, site: Site, rehearsal: Rehearsal, live: Mapping[Path, torch.Tensor]) -> bool:
    """Whether no other module's rebuild touches this one's, and its storages are laid out as the live ones are."""
    relatives = ancestors([name]) | {other for other in site.scope if name in ancestors([other])}
    if (relatives | owners(site, site.blank.seeds[name])) & rehearsal.busy - {name}:
        return False
    pairs = [(rehearsal.result.tensors[path], live[path]) for path in rehearsal.written if path[0] == name]
    return all(
        new.storage_offset() == old.storage_offset() and len(whole(new)) == len(whole(old)) for new, old in pairs
    )


class Learner:
    """Finds out how each layer is rebuilt. Layers of one kind share a proposal, but each is checked on its own."""

    def __init__(
        self,
        entries: Sequence[Entry],
        dialect: Dialect,
        spell: Callable[[Mapping[int, Parts]], Image],
        device: torch.device,
        cold_paths: Collection[Path],
    ) -> None:
        self._entries, self._spell, self._device, self._cold_paths = entries, spell, device, cold_paths
        self._dialect = dialect
        self.forget()

    def forget(self) -> None:
        """Drops what was kept from layer to layer, which would otherwise grow with each new kind."""
        self._shares = Shares(self._entries, self._dialect, self._spell)
        self._proposals: dict[object, Plan] = {}
        self._shortcuts: dict[object, Shortcut | None] = {}

    def _probe(self, indices: Collection[int]) -> dict[int, Parts]:
        """Other random weights at each call."""
        level = random.SystemRandom().uniform(0, 8)
        return {index: probe_parts(self._entries[index], self._device, level) for index in indices}

    def learn(self, site: Site, indices: Collection[int]) -> Layer:
        """`indices` are the layer's entries."""
        sent = [index for index in indices if not self._entries[index].frozen]

        def probe() -> Image:
            return self._spell(self._probe(sent))

        image, frozen_image = probe(), self._spell(self._probe([index for index in indices if index not in sent]))
        frozen = touched_in(loaded_bytes(site, frozen_image)) if frozen_image else set()
        plan, rehearsal = self._choose_plan(site, image)
        for name in owners(site, frozen) & rehearsal.busy:
            raise RecipeError(f"{name} is rebuilt as a whole, but the recipe freezes part of it. Freeze all or none.")
        rebuilt, live = rehearsal.result.tensors, take_census(site.modules(rehearsal.affected)).tensors
        lost = [path for path in live if path in self._cold_paths and path not in rebuilt]
        check_fit(rebuilt, live, rehearsal.written + lost)
        in_place = {
            seed: whole(live[path])
            for path, seed in rehearsal.survivors.items()
            if path in live
            and live[path].storage_offset() == rebuilt[path].storage_offset()
            and live[path].untyped_storage().nbytes() == seed.nbytes
        }
        # A tensor that is not written in place has to be folded, which only a busy module's are.
        staged = {path for path in rehearsal.written if rehearsal.survivors.get(path) not in in_place}
        for path in staged:
            if rehearsal.survivors.get(path) in frozen:
                raise RecipeError(f"{dotted(path)} is rebuilt as a whole, but the recipe freezes part of it.")
        shortcuts = {}
        for name, operations in rehearsal.operations.items() if not plan.left else ():
            if operations >= MIN_OPERATIONS and _stands_alone(name, site, rehearsal, live):  # noqa: SIM102
                if shortcut := self._choose_shortcut(name, site, plan, image, rehearsal, probe):
                    shortcuts[name] = shortcut, _outputs(name, rehearsal, live)
                    for seed in rehearsal.rewritten.intersection(site.blank.seeds[name]):
                        in_place.pop(seed, None)  # A gather cannot work in place.
        return Layer(
            site,
            plan,
            *self._shares.learn(site, plan, sent, lambda: self._probe(sent)),
            affected=frozenset(rehearsal.affected),
            busy=frozenset(busy_under(plan, rehearsal) | {path[0] for path in staged}),
            live={path: live[path] for path in rehearsal.written},
            constants=tuple(rehearsal.constants),
            rehearsed=rehearsal.result.constants,
            in_place=in_place,
            unchanged=frozenset(in_place.keys() & (rehearsal.untouched | frozen)),
            storages=list({address(live[path]): whole(live[path]) for path in rehearsal.written}.values()),
            shortcuts=shortcuts,
        )

    def _choose_shortcut(
        self, name: str, site: Site, plan: Plan, image: Image, rehearsal: Rehearsal, probe: Callable[[], Image]
    ) -> Shortcut | None:
        expected = _outputs(name, rehearsal, rehearsal.result.tensors)
        kind = plan, name.removeprefix(site.scope[0]), tuple((path, len(each)) for path, each in expected.items())
        if kind in self._shortcuts and self._shortcuts[kind] is None:
            return None
        try:
            shortcut = self._shortcuts.get(kind) or propose_shortcut(site, plan, name, list(expected), probe)
        except Exception:  # The engine may well refuse inputs that no checkpoint holds.
            _log.info("Studying the post-processing of %s failed.", name, exc_info=True)
            shortcut = None
        staging = Staging()
        site.load_by(plan, image, staging)
        if shortcut is None or not shortcut.gives(lambda index: staging[site.seeds[index]], expected):
            site.notices.add("{} is more than rearranged after loading, so the engine's slower code rebuilds it.", name)
            shortcut = None
        self._shortcuts[kind] = shortcut
        return shortcut

    def _choose_plan(self, site: Site, image: Image) -> tuple[Plan, Rehearsal]:
        stacks = site.stacks(image)
        kind = tuple((n, t.shape, t.dtype) for n, t in stacks.items()), tuple(seed.nbytes for seed in site.seeds)
        if plan := self._proposals.get(kind):
            rehearsal = rehearse(site, image, plan)
            if plan_holds(site, plan, image, rehearsal):
                return plan, rehearsal
        plan = trace_loader(site, image)
        rehearsal = rehearse(site, image, plan)
        if not plan_holds(site, plan, image, rehearsal):
            plan = Plan((), frozenset(stacks), plan.written, frozenset(), plan.unused)
        for name in sorted(name for name in plan.left if len(stacks[name]) > 1)[:1]:
            site.notices.add(
                "{} needs more than plain copies, so the engine's slower loader loads it.", site.name + name
            )
        self._proposals[kind] = plan
        return plan, rehearsal
