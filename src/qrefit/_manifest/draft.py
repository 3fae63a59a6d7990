"""The tensors of a *draft*: the small model whose guesses an engine's model verifies, as in MTP and EAGLE.

They are entries of one layer, after the model's own. A sync brings all of them or none.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from qrefit._errors import RecipeError
from qrefit._manifest import naming
from qrefit._manifest.architecture import compute_dtype
from qrefit._manifest.entry import DRAFT, Entry
from qrefit._manifest.inventory import Shapes, block_scales, from_shapes, is_computed
from qrefit._manifest.manifest import Manifest
from qrefit._recipe import Patterns

# What a trainer puts before the names of a draft that has a checkpoint of its own.
PREFIX = f"{DRAFT}."
_SCALES = "_scale_inv"


def is_embedded(manifest: Manifest, name: str) -> bool:
    """Whether this is a tensor of the draft that the model's own checkpoint holds."""
    is_unused = manifest.is_extra(name) and not is_computed(name)
    return is_unused and ("mtp" in name or ".layers." in name) and naming.judge(name, ())[1] != naming.TOWER


def is_wide(shapes: Shapes) -> bool:
    """Whether no weight is quantized."""
    return not any(len(shape) > 1 and _is_narrow(dtype) for shape, dtype in shapes.values())


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 or not dtype.is_floating_point


def _block_fp8(shapes: Shapes) -> set[str]:
    return {
        name for name, scale in block_scales(shapes).items() if len(shapes[name][0]) == 2 and scale.endswith(_SCALES)
    }


def is_refittable(shapes: Shapes) -> bool:
    """Whether every weight is in full precision or in block FP8."""
    quantized = _block_fp8(shapes)
    return is_wide({name: each for name, each in shapes.items() if name not in quantized})


def with_draft(manifest: Manifest, shapes: Shapes, shared: Mapping[str, bool]) -> Manifest:
    """The manifest with a draft that is stored in these tensors, which keep their formats.

    `shared` says, for `naming.EMBEDDING` and `naming.HEAD`, whether the engine gives the draft the model's own.
    """
    quantized, dtype = _block_fp8(shapes), compute_dtype(manifest.config or {})
    weights = {
        name: (shape, dtype if name in quantized else stored)
        for name, (shape, stored) in shapes.items()
        # Tables of token ids, too, stay as they were loaded.
        if stored.is_floating_point and not is_computed(name) and not name.endswith(_SCALES)
    }
    tables = {entry.shape for entry in manifest.entries if entry.reason in shared and len(entry.shape) == 2}
    entries = [
        _placed(manifest, entry, entry.member_name(0) in quantized)
        for entry in from_shapes(weights).entries
        if entry.shape not in tables or not shared.get(naming.table_kind(entry.name), False)
    ]
    patterns = Patterns(manifest.recipe.frozen)
    frozen = [entry for entry in entries if patterns.find(entry.member_name(0))]
    if frozen and len(frozen) < len(entries):
        other = next(entry for entry in entries if entry not in frozen)
        raise RecipeError(
            f"The recipe freezes {frozen[0].member_name(0)} and not {other.member_name(0)}. "
            "Freeze all of the draft or none of it."
        )
    extras = (*manifest.extras, rf"^{DRAFT}\.")
    return replace(manifest, entries=(*manifest.entries, *(() if frozen else entries)), extras=extras)


def _placed(manifest: Manifest, entry: Entry, quantized: bool) -> Entry:
    format, rule = ("fp8", manifest.recipe._rule("fp8")) if quantized else (None, None)
    return replace(entry, layer=DRAFT, format=format, rule=rule, reason="a draft's, as it is stored")
