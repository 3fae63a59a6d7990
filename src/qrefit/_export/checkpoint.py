"""`save`: a whole checkpoint folder, written with the memory of a few buckets."""

import itertools
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qrefit._dialects import Dialect, SGLangDialect, get_dialect
from qrefit._dialects.dialect import is_whole
from qrefit._dialects.gpt_oss import UNREADABLE, has_quantized_experts, own_dialect
from qrefit._errors import QrefitError
from qrefit._export.companions import companion_files, origin_of
from qrefit._export.destination import checked_destination, ownership, whole_or_nothing
from qrefit._export.drafts import left_behind, without_absent_drafts
from qrefit._export.dtypes import shapes_of, with_stored_dtypes
from qrefit._export.shards import Shards, Stored
from qrefit._export.tensors import Pair, checkpoint_tensors, require_config, resolve_source
from qrefit._folders import pinned
from qrefit._manifest import EXPERT, Manifest
from qrefit._manifest.inventory import refuse_quantized
from qrefit._recipe import Recipe
from qrefit._weights import Checkpoint, model_of
from qrefit._weights.stored_scales import StoredScales
from qrefit._weights.widened import open_source
from qrefit.engines.sglang._ignore import quantization_config as sglang_config


def save(model: Any, recipe: Recipe, folder: str | os.PathLike[str], *, dialect: str = "compressed-tensors") -> None:
    """Writes a quantized safetensors checkpoint, with its `config.json` and the tokenizer of the model's origin.

    The folder appears whole or not at all.

    Args:
        model: A transformers model in any wrappers, a folder or a hub id.
        recipe: Which layers get which format.
        folder: A new or empty folder, or one that holds only an earlier save, which is replaced.
        dialect: `"compressed-tensors"`, `"native"`, `"modelopt"`, or `"sglang"` for what stock SGLang loads.

    Raises:
        RecipeError: The recipe does not suit the model, or the dialect cannot express it.
        QrefitError: The model is already quantized or has a faulty tensor, or the folder cannot be written.
    """
    write_checkpoint(model, recipe, folder, get_dialect(dialect))


def write_checkpoint(
    model: Any,
    recipe: Recipe,
    folder: str | os.PathLike[str],
    dialect: Dialect,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Manifest:
    """Does what `save` does, and tells `on_progress` how many of the bytes are written."""
    module = model_of(model)
    if module is None and not isinstance(model, str | os.PathLike):
        raise QrefitError(
            f"A {type(model).__name__} has no configuration to save. Pass a transformers model, a folder or a hub id, "
            "or take the tensors from export()."
        )
    if module is None:
        model = pinned(model)
    # What can be refused from the configuration is refused before any weights are downloaded.
    manifest = resolve_source(model if module is None else module, recipe)
    dialect = own_dialect(manifest) or dialect.for_model(manifest)
    dialect.check(manifest)
    if not any(entry.format for entry in manifest.entries):
        recipe._warn_unused(stacklevel=3)
    if has_quantized_experts(manifest) and not own_dialect(manifest):
        warnings.warn(f"{UNREADABLE} Only the embedded engine will read this checkpoint.", stacklevel=3)
    if stack := next(iter(manifest.in_memory.restacked), None):
        warnings.warn(
            f"The experts in {stack} are written one by one, and transformers reads this family's only in stacks. "
            "Test the checkpoint in its engine.",
            stacklevel=3,
        )
    weights = open_source(model) if module is None else model
    origin = weights.folder if module is None else origin_of(module)
    destination = checked_destination(folder, origin)

    scales = StoredScales(manifest)
    if module is None:
        checkpoint, found = weights, weights.shapes
        require_config(checkpoint, manifest)
        refuse_quantized(found)
        carried = [name for name in found if manifest.is_extra(name)]
    else:
        # transformers drops a checkpoint's draft layers and activation scales as it loads it.
        checkpoint, found, carried = _weights_of_origin(origin), {}, []
        if checkpoint is not None:
            carried = left_behind(manifest, checkpoint)
            scales.read(checkpoint)
    manifest = without_absent_drafts(with_stored_dtypes(manifest, shapes_of(weights)), carried)
    extras = [Stored(name, checkpoint.shapes[name][1], tuple(checkpoint.shapes[name][0])) for name in carried]
    stacks = [name for name in found if name in manifest.sources and len(found[name][0]) == 3]
    shards = Shards([*_layout(manifest, dialect, [*stacks, *manifest.stacked]), *extras])
    companions = companion_files(manifest, _quantization_config(manifest, dialect, extras), origin, module)
    tensors: Iterable[Pair] = checkpoint_tensors(manifest, weights, dialect, scales.values)
    if module is not None:
        tensors = itertools.chain(tensors, ((name, checkpoint[name]) for name in carried))

    try:
        with whole_or_nothing(destination, shards.nbytes) as partial:
            tensors = _counted(tensors, shards.nbytes, on_progress)
            shards.write(partial, tensors, ownership([*shards.files, *companions]))
            for name, content in companions.items():
                (partial / name).parent.mkdir(exist_ok=True)
                if isinstance(content, Path):
                    shutil.copyfile(content, partial / name)
                else:
                    (partial / name).write_text(content, encoding="utf-8")
            if module is None:
                checkpoint.snapshot.check(each for each in companions.values() if isinstance(each, Path))
    except OSError as error:
        raise QrefitError(f"Cannot write {folder}: {error}. Nothing there has changed.") from error
    return manifest


def _weights_of_origin(origin: Path | None) -> Any:
    """The checkpoint that a model was loaded from, if it can still be read."""
    try:
        return Checkpoint.on_disk(origin) if origin is not None and (origin / "config.json").exists() else None
    except QrefitError as error:
        warnings.warn(f"Nothing is carried over from the weights that the model came from. {error}", stacklevel=4)
        return None


def _quantization_config(manifest: Manifest, dialect: Dialect, extras: Iterable[Stored]) -> dict[str, Any] | None:
    # Like tied copies, extras are no entries, and the ignore list must name them all the same.
    whole = replace(manifest, tied=manifest.tied | {extra.name: extra.shape for extra in extras})
    if isinstance(dialect, SGLangDialect):
        # In some models SGLang matches the list against module names of its own.
        return sglang_config(whole, dialect)
    return dialect.quantization_config(whole)


def _layout(manifest: Manifest, dialect: Dialect, stacks: Iterable[str]) -> Iterator[Stored]:
    """The checkpoint's tensors. Unquantized experts go back into those of `stacks` that hold them."""
    in_stacks: dict[int, Stored | None] = {}
    for name in stacks:
        source = manifest.sources[name]
        indices = [piece.entry for piece in source.pieces]
        entries = [manifest.entries[index] for index in indices]
        if entries and (source.pieces[0].transposed or name in manifest.in_memory.restacked):
            continue  # Its experts are quantized, or else it would be one entry.
        if entries and source.shape != entries[0].shape and entries[0].format is None and indices[0] not in in_stacks:
            pieces = [entry.member_name(expert) for expert in range(source.shape[0]) for entry in entries]
            in_stacks |= dict.fromkeys(indices)
            in_stacks[indices[0]] = Stored(name, entries[0].dtype, tuple(source.shape), pieces)
    for index, entry in enumerate(manifest.entries):
        if index in in_stacks:
            yield from filter(None, [in_stacks[index]])
            continue
        # Spelling no members at all shows each tensor's name, dtype and shape.
        nothing = {part.name: torch.empty(0, *part.shape, dtype=part.dtype) for part in entry.parts}
        empty = dialect.stored(entry, nothing)
        if is_whole(empty):
            yield from (Stored(name, each.dtype, (entry.count, *each.shape[1:])) for name, each in empty.items())
            continue
        for member in range(entry.count):
            for name, stack in empty.items():
                yield Stored(name.replace(EXPERT, str(member)), stack.dtype, tuple(stack.shape[1:]))


def _counted(tensors: Iterable[Pair], total: int, on_progress: Callable[[int, int], None]) -> Iterator[Pair]:
    done = 0
    for name, tensor in tensors:
        yield name, tensor
        done += tensor.nbytes
        on_progress(done, total)
