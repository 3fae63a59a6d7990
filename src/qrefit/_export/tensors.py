"""`export`: weights to checkpoint tensors, lazily."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from qrefit._dialects import Dialect, get_dialect, members
from qrefit._dialects.dialect import whole_runs
from qrefit._dialects.gpt_oss import own_dialect
from qrefit._errors import QrefitError, RecipeError
from qrefit._export.dtypes import holds_masters, shapes_of, with_stored_dtypes
from qrefit._export.stream import Scales, export_stream
from qrefit._manifest import Manifest
from qrefit._manifest.choice import Chooser
from qrefit._manifest.locate import model_config, quantization_of, without_quantization
from qrefit._recipe import Recipe
from qrefit._sender import quantized_runs
from qrefit._storage import values_of
from qrefit._weights import Checkpoint, model_of, named_tensors
from qrefit._weights.scales import Handover
from qrefit._weights.widened import is_source_for, open_source

Pair = tuple[str, torch.Tensor]

# Large enough to hide the cost of a launch. Sources are up to four times larger, and are held until it is full.
BUCKET_BYTES = 32 << 20


def export(
    weights: Any, recipe: Recipe, *, dialect: str = "compressed-tensors", config: Any = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Lazily yields the `(name, tensor)` pairs of a quantized checkpoint, routed experts one by one.

    Each tensor owns its memory. With a model or `config` it is on the CPU, and otherwise on its source's device.

    Args:
        weights: A module, a mapping, an iterable of `(name, tensor)` in any order, a folder or a hub id.
        recipe: Which layers get which format.
        dialect: `"compressed-tensors"`, `"native"`, `"modelopt"` or `"sglang"`. Block FP8 is written natively, but
            for the models that SGLang loads as Llama, if the dialect is `"sglang"` and the model is known.
        config: For weights that are no transformers model: its configuration, folder or hub id. With it, names become
            the checkpoint's and every tensor must arrive. Without it, each tensor is judged by its name and shape.

    Raises:
        RecipeError: The recipe does not suit the model, or the dialect lacks one of its formats.
        QrefitError: A tensor is missing, unknown, repeated, misshapen, already quantized or not finite.
    """
    spelling = get_dialect(dialect)
    chooser = Chooser(recipe)
    if isinstance(weights, str | os.PathLike):
        weights = open_source(weights)
    if config is None:
        config = weights.folder if isinstance(weights, Checkpoint) else model_of(weights)
    shapes = shapes_of(weights)
    if config is None:
        for format in filter(None, (recipe.linear, recipe.moe)):
            spelling.spelling(format)
        named = named_tensors(weights)
        return export_stream(named.items, chooser, spelling, named.input_scales, holds_masters(shapes))
    manifest = with_stored_dtypes(resolve_source(config, recipe), shapes)
    spelling = spelling.for_model(manifest)
    for format in {entry.format for entry in manifest.entries if entry.format}:
        spelling.spelling(format)
    spelling = own_dialect(manifest) or spelling
    pairs = checkpoint_tensors(manifest, weights, spelling, {})
    return ((name, tensor.detach().clone(memory_format=torch.contiguous_format)) for name, tensor in pairs)


def resolve_source(model: Any, recipe: Recipe) -> Manifest:
    """The manifest of a model that is still in full precision, or of a checkpoint in FP8 that is to leave it."""
    config = model_config(model)
    if isinstance(model, str | os.PathLike) and is_source_for(quantization_of(config), recipe):
        return Manifest.resolve(model, recipe, config=without_quantization(config))
    for section in (config, config.get("text_config") or {}):
        if not isinstance(section, Mapping):
            raise RecipeError(f"`text_config` is a {type(section).__name__}, not a configuration. Repair config.json.")
        if quantization := section.get("quantization_config") or section.get("compression_config"):
            method = quantization.get("quant_method") if isinstance(quantization, Mapping) else None
            raise RecipeError(
                f"The model is already quantized ({method or 'by an unnamed method'}), and a second rounding would "
                "add to its error. Start from the BF16 checkpoint."
            )
    return Manifest.resolve(model, recipe)


def require_config(checkpoint: Checkpoint, manifest: Manifest) -> None:
    """Raises unless the manifest, which was made first, is of this checkpoint."""
    if json.dumps(checkpoint.config) != json.dumps(manifest.config):  # As text, since NaN does not equal itself.
        raise QrefitError(f"{checkpoint.folder} changed while it was being read. Try again once it is whole.")


def checkpoint_tensors(manifest: Manifest, weights: Any, dialect: Dialect, scales: Scales) -> Iterator[Pair]:
    """The manifest's tensors and the source's extras. Each is valid until the next is asked for.

    `scales` are the NVFP4 activation scales to use where the weights have none.
    """
    extras: list[Pair] = []
    streamed = not isinstance(weights, Mapping | torch.nn.Module | list | tuple)
    if streamed:
        named = named_tensors(weights)
        weights = named._replace(items=_set_extras_aside(manifest, named.items, extras))
    handover = Handover(weights, scales=dict(scales))
    for entry, first, parts in whole_runs(quantized_runs(manifest, handover, bucket_bytes=BUCKET_BYTES), dialect):
        yield from members(dialect.stored(entry, parts), first)
        while extras:
            yield extras.pop(0)
    if isinstance(weights, Mapping):
        yield from ((name, values_of(weights[name], name)) for name in weights if manifest.is_extra(name))
    elif isinstance(weights, list | tuple) and not streamed:
        yield from ((name, values_of(tensor, name)) for name, tensor in weights if manifest.is_extra(name))
    yield from extras


def _set_extras_aside(manifest: Manifest, pairs: Iterable[Pair], extras: list[Pair]) -> Iterator[Pair]:
    for name, tensor in pairs:
        if manifest.is_extra(name):
            extras.append((name, values_of(tensor, name).detach().clone()))
        else:
            yield name, tensor
