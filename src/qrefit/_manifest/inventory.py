"""A model's tensors before any recipe, gathered from names and shapes."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from qrefit._errors import RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest import naming
from qrefit._manifest.conversions import Rearrangement
from qrefit._manifest.entry import EXPERT, Entry

# Old checkpoints store these, and every model computes them anew.
COMPUTED = (r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$", r"(^|\.)position_ids$")
MASTER_DTYPES = (torch.float32, torch.float64)

Shapes = Mapping[str, tuple[Sequence[int], torch.dtype]]


@dataclass(frozen=True)
class InMemory:
    """How the tensors of this process's transformers model differ from the checkpoint's."""

    renames: dict[str, str] = field(default_factory=dict)  # To a name that the entries imply, or to a stack's entries.
    transposed: set[str] = field(default_factory=set)  # Those values of `renames` that are held inputs first.
    either_way: set[str] = field(default_factory=set)  # Stacks that a checkpoint may hold transposed.
    rearranged: dict[str, tuple[Rearrangement, str]] = field(default_factory=dict)  # Each with its name in that.
    # Stacks of the checkpoint that are laid out otherwise, and split: their shapes, and each entry's rows in them.
    restacked: dict[str, tuple[torch.Size, dict[str, range]]] = field(default_factory=dict)

    def with_short_names(self) -> "InMemory":
        """A trainer may load only the language model of a multimodal checkpoint, which then has shorter names."""
        renames, rearranged = (
            {name.replace(".language_model.", ".", 1): value for name, value in each.items()} | each
            for each in cast(Any, (self.renames, self.rearranged))
        )
        return replace(self, renames={name: to for name, to in renames.items() if name != to}, rearranged=rearranged)


@dataclass(frozen=True)
class Inventory:
    """The entries without formats, and the other names that the model's tensors go by."""

    entries: tuple[Entry, ...]
    tied: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Copies of another tensor, with their shapes.
    extras: tuple[str, ...] = COMPUTED  # Expressions for what checkpoints hold and the model ignores.
    stacked: tuple[str, ...] = ()  # The experts that transformers reads only in stacks, by checkpoint name.
    memory: InMemory = field(default_factory=InMemory)
    origins: dict[str, str] = field(default_factory=dict)  # From each of `tied` to the tensor that it copies.


def is_computed(name: str) -> bool:
    return any(re.search(pattern, name) for pattern in COMPUTED)


def refuse_quantized(shapes: Shapes) -> None:
    """Raises for a weight that was quantized before, by any tool."""
    for name, (_, dtype) in shapes.items():
        if _is_quantized(name, dtype):
            raise RecipeError(f"{name} is {dtype}, so it is already quantized. Start from the BF16 weights.")


def block_scales(shapes: Shapes) -> dict[str, str]:
    """From each weight in block FP8 to its scales."""
    found = {}
    for name, (shape, dtype) in shapes.items():
        if dtype == torch.float8_e4m3fn and len(shape) > 1:
            grid = [*shape[:-2], *FORMATS["fp8"].scale_shape(*shape[-2:])]
            for scale in (f"{name}_scale_inv", f"{name}_scale", f"{naming.module_of(name)}.scale"):
                if scale in shapes and list(shapes[scale][0]) == grid:
                    found[name] = scale
    return found


def widened(shapes: Shapes, dtype: torch.dtype) -> Shapes:
    """The tensors once those in block FP8 are multiplied by their scales."""
    scales = block_scales(shapes)
    gone = set(scales.values())
    return {
        name: (shape, dtype if name in scales else was) for name, (shape, was) in shapes.items() if name not in gone
    }


def has_only_wide_weights(shapes: Shapes) -> bool:
    return not any(_is_quantized(name, dtype) for name, (_, dtype) in shapes.items())


def _is_quantized(name: str, dtype: torch.dtype) -> bool:
    is_weight = name.endswith(("weight", "weight_packed", "_proj", "_proj_blocks"))
    return is_weight and (dtype.itemsize == 1 or not dtype.is_floating_point)


def split_stack(members: Sequence[str], shape: Sequence[int], dtype: torch.dtype) -> list[Entry]:
    """The entries in a `[experts, rows, cols]` tensor."""
    return [naming.new_entry(name, (shape[1] // len(members), shape[2]), dtype, shape[0]) for name in members]


def is_plain_stack(name: str, shapes: Shapes) -> bool:
    """Whether a tensor stacks experts as `[experts, outputs, inputs]`, going by its neighbours' shapes."""
    members, shape = naming.stacked_members(name), shapes[name][0]
    if not members or len(shape) != 3 or shape[1] % len(members) or f"{name}_bias" in shapes:
        return False
    neighbours = [other for other in naming.stacked_names(members[0].partition(f".{EXPERT}.")[0]) if other in shapes]
    return len({expert_sizes(other, shapes[other][0]) for other in neighbours if len(shapes[other][0]) == 3}) == 1


def expert_sizes(name: str, shape: Sequence[int]) -> tuple[int, int]:
    """The hidden and intermediate sizes that a stack implies. A layer's stacks disagree if they are transposed."""
    members = naming.stacked_members(name)
    rows, cols = shape[1] // len(members), shape[2]
    return (rows, cols) if members[0].endswith((".down_proj.weight", ".w2.weight")) else (cols, rows)


def gather(entries: Iterable[tuple[Entry, int]]) -> tuple[Entry, ...]:
    """Joins runs of members, each given with its first index, into whole entries in the manifest's order."""
    runs: dict[str, list[tuple[int, Entry]]] = {}
    for entry, first in entries:
        runs.setdefault(entry.name, []).append((first, entry))
    joined = []
    for found in runs.values():
        entry, count = found[0][1], 0
        for first, run in sorted(found, key=lambda pair: pair[0]):
            if first != count:
                fault = "is missing" if first > count else "is there twice"
                raise RecipeError(f"{entry.member_name(min(first, count))} {fault}. Check the checkpoint's files.")
            if run.shape != entry.shape:
                raise RecipeError(
                    f"{entry.member_name(first)} has shape {list(run.shape)}, and other experts of its layer "
                    f"{list(entry.shape)}. qrefit needs a layer's routed experts to be alike."
                )
            count += run.count
        joined.append(replace(entry, count=count))
    sizes = Counter(entry.group for entry in joined)
    joined = [entry if sizes[entry.group] > 1 else replace(entry, group=None) for entry in joined]
    return tuple(sorted(joined, key=naming.entry_order))


def from_shapes(shapes: Shapes) -> Inventory:
    """The inventory of a checkpoint whose architecture transformers cannot describe."""
    refuse_quantized(shapes)
    sizes: Counter[torch.dtype] = Counter()
    for shape, dtype in shapes.values():
        sizes[dtype] += torch.Size(shape).numel()
    # Among 16-bit weights a float32 tensor was kept so on purpose. Among float32 weights it is a master copy.
    masters = sizes.most_common(1)[0][0] in MASTER_DTYPES
    runs: list[tuple[Entry, int]] = []
    stacked = []
    for name, (shape, dtype) in shapes.items():
        if masters and dtype in MASTER_DTYPES:
            dtype = torch.bfloat16
        if is_plain_stack(name, shapes):
            runs += [(entry, 0) for entry in split_stack(naming.stacked_members(name), shape, dtype)]
            stacked.append(name)
        elif not name.endswith("rotary_emb.inv_freq"):
            template, index = naming.split_member(name)
            runs.append((kept_in_float32(naming.new_entry(template, shape, dtype)), index))
    return Inventory(gather(runs), stacked=tuple(stacked))


def kept_in_float32(entry: Entry) -> Entry:
    """A projection that the model holds in float32 is too sensitive to quantize."""
    if entry.role != "other" and entry.dtype in MASTER_DTYPES:
        return replace(entry, role="other", reason="the model keeps it in float32")
    return entry
