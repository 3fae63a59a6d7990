"""Runs a layer's cold load on staging, and observes what it does. Live storage is not written."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from qrefit._receiver.blank import Seed
from qrefit._receiver.census import Census, Path, address, bits, layout, same, take_census
from qrefit._receiver.site import Image, Plan, Site, Staging, ancestors
from qrefit._receiver.trace import Marking, Trace, without_pools


@dataclass(slots=True)
class Rehearsal:
    """What one cold load of a layer was seen to do."""

    affected: set[str]
    busy: set[str]
    result: Census
    written: list[Path]
    constants: list[Path]
    survivors: dict[Path, Seed]  # Paths whose tensor is still on a blank storage.
    untouched: set[Seed]
    rewritten: set[Seed]  # Blank storages that post-processing changed in place.
    operations: dict[str, int]  # Of each module's post-processing.


def _changed(before: Census, after: Census) -> set[Path]:
    def places(census: Census) -> set[tuple[Path, object]]:
        return {(path, (tensor.data_ptr(), layout(tensor))) for path, tensor in census.tensors.items()}

    return {path for path, _ in places(before) ^ places(after)}


def touched_in(staging: Staging) -> set[Seed]:
    return {seed for seed, storage in staging.items() if not torch.equal(storage, seed.fresh())}


def owners(site: Site, seeds: Collection[Seed]) -> set[str]:
    return {name for name in site.scope if any(seed in seeds for seed in site.blank.seeds[name])}


def rehearse(site: Site, image: Image, proposal: Plan) -> Rehearsal:
    staging, operations, live = Staging(), {}, take_census(site.modules(site.scope))
    with site.staged(site.scope, staging):
        blank = take_census(site.modules(site.scope))
        site.load(image)
        loaded = take_census(site.modules(site.scope))
        # Bytes show writes that the trace cannot see. The trace shows those that happen to change no byte.
        touched = touched_in(staging) | {site.seeds[index] for index in proposal.written}
        busy = {path[0] for path in _changed(blank, loaded)}
        affected = busy | owners(site, touched)
        affected |= ancestors(affected) & set(site.scope)
        as_loaded = {seed: staging[seed].clone() for name in affected for seed in site.blank.seeds[name]}
        for name, module in site.modules(affected).items():
            with Marking() as watch:
                site.adapter.post_process(module)
            operations[name] = watch.operations
        processed = take_census(site.modules(site.scope))
    rewritten = {seed for seed, storage in as_loaded.items() if not torch.equal(storage, staging[seed])}
    busy |= {path[0] for path in _changed(loaded, processed)} | owners(site, rewritten)
    busy |= {name for name, count in operations.items() if count}
    # A flag that only the loader sets is its bookkeeping. A value that differs from the live one follows the weights.
    constants = [
        path
        for path, value in processed.constants.items()
        if value != (loaded if isinstance(value, bool) else blank).constants.get(path) and path[0] in affected | busy
    ]
    busy |= {path[0] for path in constants if processed.constants[path] != live.constants.get(path)}
    affected |= busy
    seed_at = {address(storage): seed for seed, storage in staging.items()}
    result = Census({path: t for path, t in processed.tensors.items() if path[0] in affected}, processed.constants)
    survivors = {path: seed_at[address(t)] for path, t in result.tensors.items() if address(t) in seed_at}
    untouched = staging.keys() - touched - rewritten
    written = [path for path in result.tensors if survivors.get(path) not in untouched]
    written = [path for path in written if path in survivors or not Marking.never_written(result.tensors[path])]
    return Rehearsal(affected, busy, result, written, constants, survivors, untouched, rewritten, operations)


def loaded_bytes(site: Site, image: Image, only: Collection[str] | None = None) -> Staging:
    staging = Staging()
    with site.staged(site.scope, staging):
        site.load(image, only)
    return staging


def trace_loader(site: Site, image: Image) -> Plan:
    """A proposal, yet to be checked."""
    staging, stacks = Staging(), site.stacks(image)
    storages = [staging[seed] for seed in site.seeds]
    with site.staged(site.scope, staging), without_pools(), Trace(stacks, storages) as trace:
        site.load(image)

    def is_alike(other: Staging) -> bool:
        return all(torch.equal(storage, other[seed]) for seed, storage in staging.items())

    def only_pads(name: str) -> bool:
        """A rank that holds just the padding of a tensor zeroes it when the tensor comes, whatever its values."""
        other = (bits(stacks[name]) ^ 1).view(stacks[name].dtype)
        changed = [{key: other if stack is stacks[name] else stack for key, stack in each.items()} for each in image]
        return is_alike(loaded_bytes(site, changed))

    unread = stacks.keys() - trace.read()
    unused = frozenset(name for name in unread if is_alike(loaded_bytes(site, image, stacks.keys() - {name})))
    plan = trace.propose()
    return replace(plan, left=plan.left - unused - set(filter(only_pads, unread - unused)), unused=unused)


def busy_under(plan: Plan, rehearsal: Rehearsal) -> set[str]:
    """The loader needs every module that it reaches to be blank."""
    return rehearsal.affected if plan.left else rehearsal.busy


def plan_holds(site: Site, plan: Plan, image: Image, rehearsal: Rehearsal) -> bool:
    covered = {site.seeds[index] for index in plan.covered}
    staging = Staging(lambda seed: seed.allocate().fill_(0xA5) if seed in covered else seed.fresh())
    with site.staged(site.scope, staging):
        site.load_by(plan, image, staging)
        site.post_process(busy_under(plan, rehearsal))
        result = take_census(site.modules(rehearsal.affected))
    expected = rehearsal.result
    return all(
        path in result.tensors and same(result.tensors[path], expected.tensors[path]) for path in rehearsal.written
    ) and all(
        result.constants.get(path) == expected.constants[path]
        for path in rehearsal.constants
        if path[0] in rehearsal.busy
    )
