"""Turns QAT on and off in a Megatron model. Neither needs other ranks."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qrefit._errors import QrefitError, RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest.choice import summary
from qrefit._qat.megatron import internals
from qrefit._qat.megatron.forwards import ExpertsForward, Forward, LinearForward, Projection, UnfusedForward
from qrefit._qat.megatron.matching import local_layers, match
from qrefit._qat.megatron.scales import BridgedScales
from qrefit._qat.megatron.shards import Shard
from qrefit._qat.scales import Site
from qrefit._recipe import Recipe
from qrefit._recipe.activations import TOKEN_SCALES
from qrefit._weights.scales import OWNER, QAT, STATE_KEY


@dataclass(frozen=True)
class StageQat:
    """What a link compares with its engines: as `Qat`, for the layers that this rank holds."""

    recipe: Recipe
    weight_only: frozenset[str]
    covered: frozenset[tuple[str, str, torch.dtype]]
    layers: frozenset[int]


def enable(model: Any, recipe: Recipe, weight_only: Collection[str], config: Any) -> None:
    """`enable_qat` for a Megatron model, or for a list of this rank's chunks."""
    if not isinstance(recipe, Recipe):
        raise RecipeError(f"The recipe is a {type(recipe).__name__}. Pass a qrefit.Recipe, or Recipe.load(path).")
    chunks = internals.chunks_of(model)
    layers = local_layers(chunks)
    wanted = [name for name in (recipe.linear, recipe.moe) if name]
    for layer in layers if wanted else ():
        internals.check_settings(layer.config)
    shards = [Shard(found) for found in match(layers, recipe, config)]
    projections = [Projection(each, _rounds(each, weight_only)) for each in shards]
    forwards = _forwards(projections)
    total = max((layer.config.num_layers for layer in layers), default=0)
    if not shards and len(layers) == total > 0:
        recipe._warn_unused(stacklevel=3)
    if joined := [shard.entries[0].name for shard in shards if shard.joins]:
        warnings.warn(
            f"Tensor parallelism cuts through blocks in the modules that hold {summary(joined)}. QAT gathers their "
            "shards at each use, which is exact but slower. A lower tensor-parallel size may avoid that.",
            stacklevel=3,
        )
    rounded = [
        name
        for name, role in ((recipe.linear, "linear"), (recipe.moe, "expert"))
        if recipe._rounding(role) not in (False, TOKEN_SCALES)
    ]
    needed = any(name and FORMATS[name].has_global and name not in weight_only for name in rounded)
    scales = BridgedScales(_share_scales(projections), [layer.number for layer in layers], total, needed)
    inners = [internals.unwrapped(chunk) for chunk in chunks]
    if OWNER in vars(inners[0]):
        scales.restore(vars(inners[0])[OWNER].state())
    disable(model)
    for stand_in in forwards:
        vars(stand_in.module)["forward"] = stand_in.forward
    covered = frozenset((e.member_name(0), each.format.name, each.dtype) for each in shards for e in each.entries)
    qat = StageQat(recipe, frozenset(weight_only), covered, frozenset(layer.number for layer in layers))
    for inner in inners:
        vars(inner).update({STATE_KEY: scales.renew, OWNER: scales, QAT: qat})


def disable(model: Any) -> None:
    """`disable_qat` for the same."""
    for chunk in internals.chunks_of(model):
        for module in chunk.modules() if isinstance(chunk, nn.Module) else ():
            if STATE_KEY in vars(module):
                for name in (STATE_KEY, OWNER, QAT):
                    del vars(module)[name]
            if _has_qat(module):
                del vars(module)["forward"]


def _rounds(shard: Shard, weight_only: Collection[str]) -> bool:
    return shard.entries[0].input_rule is not None and shard.format.name not in weight_only


def _has_qat(module: nn.Module) -> bool:
    return isinstance(getattr(vars(module).get("forward"), "__self__", None), Forward)


def _forwards(projections: Sequence[Projection]) -> list[Forward]:
    forwards: list[Forward] = []
    experts: dict[nn.Module, list[Projection]] = {}
    for projection in projections:
        linear = projection.shard.linear
        if projection.is_unfused and getattr(linear.config, "delay_wgrad_compute", False):
            raise QrefitError(
                f"To round the input of {linear.path}, QAT runs it outside Transformer Engine, where Megatron's "
                "delay_wgrad_compute cannot work. Turn that off."
            )
        if not linear.is_stacked:
            forwards.append((UnfusedForward if projection.is_unfused else LinearForward)(linear.module, [projection]))
        if linear.experts is not None and (linear.is_stacked or projection.activations):
            experts.setdefault(linear.experts, []).append(projection)
    for module, inside in experts.items():
        stacked = [projection for projection in inside if projection.shard.linear.is_stacked]
        forwards.append(ExpertsForward(module, stacked, inside[0].activations))
    for stand_in in forwards:
        if "forward" in vars(stand_in.module) and not _has_qat(stand_in.module):
            raise QrefitError(
                f"Something has replaced the forward pass of a {type(stand_in.module).__name__} that the recipe "
                "quantizes, and QAT would discard it. Leave that patch out, or add the layer to the recipe's `ignore`."
            )
    return forwards


def _share_scales(projections: Sequence[Projection]) -> list[Site]:
    """Joins the NVFP4 projections that engines fuse, and a layer's experts in their input scale."""
    fused: dict[str, list[Projection]] = {}
    for projection in projections:
        if projection.shard.format.has_global:
            fused.setdefault(projection.shard.units[0], []).append(projection)
    sites = []
    for together in fused.values():
        shards = [projection.shard for projection in together]
        site = Site(list(dict.fromkeys(entry.name for shard in shards for entry in shard.entries)))
        for projection in together:
            if projection.shard.linear.experts is None:
                projection.shard.mates = [shard for shard in shards if shard is not projection.shard]
            projection.site = site if shards[0].entries[0].has_static_input else None
        if together[0].activations and together[0].site:
            sites.append(site)
    return sites
