"""Learns how a layer is rebuilt, by rehearsing its cold load on random weights. Live storage is not written.

A short cut is taken only if it gave the same bytes as the engine's own loader and post-processing.
"""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch

from qrefit._errors import RecipeError, SyncError
from qrefit._receiver.blank import Seed
from qrefit._receiver.census import Census, Path, dotted, take_census
from qrefit._receiver.layer import Image, Layer, Site, Staging, check_fit
from qrefit._receiver.plan import Plan
from qrefit._receiver.scope import ancestors
from qrefit._receiver.storage import address, layout, same, whole
from qrefit._receiver.trace import Marking, Trace

_log = logging.getLogger("qrefit")


@dataclass(slots=True)
class _Rehearsal:
    affected: set[str]
    busy: set[str]
    result: Census
    written: list[Path]
    constants: list[Path]
    survivors: dict[Path, Seed]  # Paths whose tensor is still on a blank storage.
    untouched: set[Seed]


def _changed(before: Census, after: Census) -> set[Path]:
    def places(census: Census) -> set[tuple[Path, object]]:
        tensors = {(path, (tensor.data_ptr(), layout(tensor))) for path, tensor in census.tensors.items()}
        return tensors | set(census.constants.items())

    return {path for path, _ in places(before) ^ places(after)}


def _touched(staging: Staging) -> set[Seed]:
    return {seed for seed, storage in staging.items() if not torch.equal(storage, seed.fresh())}


def _owners(site: Site, seeds: Collection[Seed]) -> set[str]:
    return {name for name in site.scope if any(seed in seeds for seed in site.blank.seeds[name])}


def _rehearse(site: Site, image: Image, proposal: Plan) -> _Rehearsal:
    staging = Staging()
    with site.staged(site.scope, staging):
        blank = take_census(site.modules(site.scope))
        site.load(image)
        loaded = take_census(site.modules(site.scope))
        # Bytes show writes that the trace cannot see. The trace shows those that happen to change no byte.
        touched = _touched(staging) | {site.seeds[index] for index in proposal.written}
        busy = {path[0] for path in _changed(blank, loaded)}
        affected = busy | _owners(site, touched)
        affected |= ancestors(affected) & set(site.scope)
        as_loaded = {seed: staging[seed].clone() for name in affected for seed in site.blank.seeds[name]}
        for name, module in site.modules(affected).items():
            with Marking() as watch:
                site.adapter.post_process(module)
            if watch.operations:
                busy.add(name)
        processed = take_census(site.modules(site.scope))
    rewritten = {seed for seed, storage in as_loaded.items() if not torch.equal(storage, staging[seed])}
    busy |= {path[0] for path in _changed(loaded, processed)} | _owners(site, rewritten)
    affected |= busy
    seed_at = {address(storage): seed for seed, storage in staging.items()}
    result = Census({path: t for path, t in processed.tensors.items() if path[0] in affected}, processed.constants)
    survivors = {path: seed_at[address(t)] for path, t in result.tensors.items() if address(t) in seed_at}
    untouched = staging.keys() - touched - rewritten
    written = [path for path in result.tensors if survivors.get(path) not in untouched]
    written = [path for path in written if path in survivors or not Marking.never_written(result.tensors[path])]
    constants = [path for path, value in result.constants.items() if blank.constants.get(path) != value]
    return _Rehearsal(affected, busy, result, written, constants, survivors, untouched)


def _loaded_bytes(site: Site, image: Image, only: Collection[str] | None = None) -> Staging:
    staging = Staging()
    with site.staged(site.scope, staging):
        site.load(image, only)
    return staging


def _trace(site: Site, image: Image) -> tuple[Plan, set[str]]:
    """A proposal, and the stacks that the loader makes no use of."""
    staging, stacks = Staging(), site.stacks(image)
    storages = [staging[seed] for seed in site.seeds]
    with site.staged(site.scope, staging), Trace(stacks, storages) as trace:
        site.load(image)

    def is_unused(name: str) -> bool:
        without = _loaded_bytes(site, image, stacks.keys() - {name})
        return all(torch.equal(storage, without[seed]) for seed, storage in staging.items())

    unused = set(filter(is_unused, stacks.keys() - trace.read()))
    plan = trace.propose()
    return replace(plan, left=plan.left - unused), unused


def _busy(plan: Plan, rehearsal: _Rehearsal) -> set[str]:
    """The loader needs every module that it reaches to be blank."""
    return rehearsal.affected if plan.left else rehearsal.busy


def _holds(site: Site, plan: Plan, image: Image, rehearsal: _Rehearsal) -> bool:
    covered = {site.seeds[index] for index in plan.covered}
    staging = Staging(lambda seed: seed.allocate().fill_(0xA5) if seed in covered else seed.fresh())
    with site.staged(site.scope, staging):
        site.load_by(plan, image, staging)
        site.post_process(_busy(plan, rehearsal))
        result = take_census(site.modules(rehearsal.affected))
    expected = rehearsal.result
    return all(
        path in result.tensors and same(result.tensors[path], expected.tensors[path]) for path in rehearsal.written
    ) and all(result.constants.get(path) == expected.constants[path] for path in rehearsal.constants)


class Learner:
    """Layers of one kind share a proposal, but each is checked on its own."""

    def __init__(self, cold_paths: Collection[Path], may_be_unused: Callable[[str], bool]) -> None:
        self._cold_paths = cold_paths
        self._may_be_unused = may_be_unused
        self._proposals: dict[object, Plan] = {}
        self._warned = False

    def learn(self, site: Site, image: Image, frozen_image: Image) -> Layer:
        frozen = _touched(_loaded_bytes(site, frozen_image)) if frozen_image else set()
        plan, rehearsal = self._choose_plan(site, image)
        for name in _owners(site, frozen) & rehearsal.busy:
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
        return Layer(
            site,
            plan,
            affected=frozenset(rehearsal.affected),
            busy=frozenset(_busy(plan, rehearsal) | {path[0] for path in staged}),
            live={path: live[path] for path in rehearsal.written},
            constants=tuple(rehearsal.constants),
            in_place=in_place,
            unchanged=frozenset(in_place.keys() & (rehearsal.untouched | frozen)),
            storages=list({address(live[path]): whole(live[path]) for path in rehearsal.written}.values()),
        )

    def _choose_plan(self, site: Site, image: Image) -> tuple[Plan, _Rehearsal]:
        stacks = site.stacks(image)
        kind = tuple((n, t.shape, t.dtype) for n, t in stacks.items()), tuple(seed.nbytes for seed in site.seeds)
        if plan := self._proposals.get(kind):
            rehearsal = _rehearse(site, image, plan)
            if _holds(site, plan, image, rehearsal):
                return plan, rehearsal
        plan, unused = _trace(site, image)
        for name in (name for stacks in image for name in stacks):
            if name.removeprefix(site.name) in unused and not self._may_be_unused(name):
                raise SyncError(
                    f"The engine's loader drops {name.replace('{}', '0')} without using it. "
                    "If the engine has no need of it, add it to the recipe's `frozen`."
                )
        rehearsal = _rehearse(site, image, plan)
        if not _holds(site, plan, image, rehearsal):
            plan = Plan((), frozenset(stacks), plan.written, frozenset())
            if not self._warned:
                _log.warning("%s is loaded by more than plain copies, so it goes through the slower loader.", site.name)
                self._warned = True
        self._proposals[kind] = plan
        return plan, rehearsal
