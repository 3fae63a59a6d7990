"""Matches this rank's projections with the checkpoint's entries, and refuses what the recipe wants beyond them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from qrefit._errors import QrefitError, RecipeError
from qrefit._manifest import Manifest, naming
from qrefit._manifest.choice import apply_recipe, summary
from qrefit._manifest.entry import Entry
from qrefit._manifest.inventory import COMPUTED, gather
from qrefit._qat.megatron import internals, layouts
from qrefit._qat.megatron.internals import Linear
from qrefit._recipe import Recipe

# What patterns may name though it is never quantized. Without a checkpoint these would seem to match nothing.
_UNQUANTIZED = ("model.embed_tokens.weight", "model.norm.weight")
_UNQUANTIZED_IN_LAYER = ("mlp.gate", "mlp.shared_expert_gate", "input_layernorm", "post_attention_layernorm")


class Layer(NamedTuple):
    """A layer that this rank holds."""

    number: int  # In the whole model, from 0.
    module: Any
    config: Any
    linears: list[Linear]
    others: list[tuple[str, str]]  # Projections that QAT cannot cover: where they are, and what.


class Match(NamedTuple):
    """A projection, the checkpoint's matrices in it, and the positions of their rows."""

    linear: Linear
    entries: list[Entry]
    positions: list[torch.Tensor]


def local_layers(chunks: Sequence[Any]) -> list[Layer]:
    layers = []
    for chunk in chunks:
        if not isinstance(chunk, nn.Module):
            raise QrefitError(f"One of the model's chunks is a {type(chunk).__name__}. Pass a list of modules.")
        inner = internals.unwrapped(chunk)
        found = list(internals.layers(inner))
        # A pipeline stage may have only the embedding or the head.
        if not found and not hasattr(inner, "pre_process"):
            raise QrefitError(f"A {type(inner).__name__} holds no transformer layer. Pass the model, or its chunks.")
        for number, path, module in found:
            linears = list(internals.linears(module, path))
            layers.append(Layer(number, module, module.config, linears, list(internals.others(module, path, linears))))
    if len({layer.number for layer in layers}) < len(layers):
        raise QrefitError("Two layers have the same number. Pass the chunks of one model, each of them once.")
    return layers


def match(layers: Sequence[Layer], recipe: Recipe, config: Any) -> Iterator[Match]:
    """The projections in which the recipe quantizes something."""
    if not layers:
        return
    entries = _assumed(layers, recipe) if config is None else Manifest.resolve(config, recipe).entries
    for entry in entries:
        if entry.format and layer_number(entry) is None:
            raise RecipeError(f"QAT covers a Megatron model's layers, and {entry.name} is in none. Add it to `ignore`.")
    numbered = by_layer(entries, layers[0].config.num_layers)
    for layer in layers:
        named = numbered.get(layer.number, {})
        missing = {entry.name: None for entry in named.values() if entry.format and config is not None}
        for linear in layer.linears:
            names = next((names for names in layouts.spellings(linear) if all(name in named for name in names)), [])
            found = [named[name] for name in names]
            if any(entry.format for entry in found):
                yield _checked(Match(linear, found, layouts.row_positions(linear, len(found))))
                for entry in found:
                    missing.pop(entry.name, None)
        _refuse_uncovered(layer, list(missing))


def layer_number(entry: Entry) -> int | None:
    """That of the layer that a projection is in."""
    number = entry.layer.rpartition(".")[2]
    return int(number) if entry.role != "other" and number.isdecimal() else None


def by_layer(entries: Sequence[Entry], count: int) -> dict[int, dict[str, Entry]]:
    """Each layer's projections, by their names within it."""
    numbered: dict[int, dict[str, Entry]] = {}
    for entry in entries:
        if (number := layer_number(entry)) is not None:
            numbered.setdefault(number, {})[entry.name.removeprefix(f"{entry.layer}.")] = entry
    if numbered and max(numbered) + 1 != count:
        raise RecipeError(
            f"The Megatron model has {count} layers, and the checkpoint {max(numbered) + 1}. "
            "Use the checkpoint that this model was made from, as `config` and in the engine."
        )
    return numbered


def _assumed(layers: Sequence[Layer], recipe: Recipe) -> tuple[Entry, ...]:
    """The entries of a checkpoint with the usual names. Other stages' layers are taken to be like this one's."""
    own: dict[int, dict[str, tuple[tuple[int, int], torch.dtype, int]]] = {}
    for layer in layers:
        for path, what in layer.others:
            if recipe.moe if ".experts" in path else recipe.linear:
                raise RecipeError(
                    f"QAT cannot cover {path}, {what}. Build it from the module types that qrefit supports, or name "
                    "the checkpoint with `config=` and add the layer to the recipe's `ignore`."
                )
        for linear in layer.linears:
            names, cols = layouts.spellings(linear)[0], layouts.whole_shape(linear)[1]
            dtype = torch.float16 if linear.config.fp16 else torch.bfloat16
            count = linear.config.num_moe_experts if linear.block == "experts" else 1
            for name, rows in zip(names, layouts.row_positions(linear, len(names)), strict=True):
                own.setdefault(layer.number, {})[name] = (len(rows), cols), dtype, count
    typical = {name: details for matrices in own.values() for name, details in matrices.items()}
    entries, unquantized = [], list(_UNQUANTIZED)
    for number in range(layers[0].config.num_layers):
        prefix = f"model.layers.{number}"
        entries += [naming.new_entry(f"{prefix}.{name}", *rest) for name, rest in own.get(number, typical).items()]
        unquantized += [f"{prefix}.{name}.weight" for name in _UNQUANTIZED_IN_LAYER]
    return apply_recipe(gather((entry, 0) for entry in entries), recipe, unquantized, COMPUTED)


def _checked(match: Match) -> Match:
    linear = match.linear
    count = linear.config.num_moe_experts if linear.block == "experts" else 1
    for entry, rows in zip(match.entries, match.positions, strict=True):
        here, there = [count, len(rows), layouts.whole_shape(linear)[1]], [entry.count, *entry.shape]
        if here != there:
            start = 0 if linear.block == "experts" else 1
            raise RecipeError(
                f"{summary([entry.name])} has shape {there[start:]} in the checkpoint, but {here[start:]} in "
                f"{linear.path}. Pass the `config` of the checkpoint that this model was made from."
            )
    return match


def _refuse_uncovered(layer: Layer, missing: Sequence[str]) -> None:
    if not missing:
        return
    if layer.others:
        kinds = "; ".join(f"{path} is {what}" for path, what in layer.others[:4])
        cause = f"{kinds}. Build the layer from the module types that qrefit supports"
    else:
        cause = "none of the Megatron layer's projections goes by such a name. Check `config`"
    raise RecipeError(f"QAT cannot cover {summary(missing)}: {cause}, or add these names to the recipe's `ignore`.")
