"""Gives a checkpoint that is already quantized, in any dialect, the spelling that the engine was configured for.

SGLang drops names that it does not know without a word, so an MXFP4 checkpoint as compressed-tensors writes it would
otherwise load with all its experts zero.
"""

from collections.abc import Iterable, Iterator

import torch

from qrefit._dialects import Dialect, members
from qrefit._errors import RecipeError
from qrefit._manifest import Entry, Manifest, naming
from qrefit._manifest.entry import DEFAULT_INPUT_SCALE

# For each name within a module: the part that it holds, and whether it holds its reciprocal.
_PARTS = {
    "weight": ("data", False),
    "weight_packed": ("data", False),
    "weight_scale": ("scale", False),
    "weight_scale_inv": ("scale", False),
    "weight_scale_2": ("global_scale", False),
    "weight_global_scale": ("global_scale", True),
    "input_scale": ("input_scale", False),
    "input_global_scale": ("input_scale", True),
}


def respelled(
    weights: Iterable[tuple[str, torch.Tensor]], manifest: Manifest, dialect: Dialect
) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors of quantized layers are renamed and converted. All others pass through.

    An engine would cast codes into a wide layer, and leave a scale that never comes uninitialized. Both are refused.
    """
    entries = {naming.module_of(entry.name): entry for entry in manifest.entries if entry.format}
    wide = {entry.name for entry in manifest.entries if not entry.format and entry.dtype.is_floating_point}
    arrived: dict[tuple[str, int], set[str]] = {}
    for name, tensor in weights:
        template, member = naming.split_member(name)
        module, _, leaf = template.rpartition(".")
        if leaf == "weight_packed" and tensor.dtype == torch.int32:
            tensor = tensor.contiguous().view(torch.uint8)
        if tensor.element_size() == 1 and template.removesuffix("_packed") in wide:
            raise RecipeError(
                f"{name} is {tensor.dtype} in the checkpoint, and this engine keeps that layer in full precision: "
                "`qrefit plan` says why. Start from the BF16 checkpoint, or export it again."
            )
        if module not in entries or leaf not in _PARTS:
            yield name, tensor
            continue
        entry, (part, reciprocal) = entries[module], _PARTS[leaf]
        expected = {each.name: each for each in entry.parts}
        if part not in expected:
            continue
        arrived.setdefault((module, member), set()).add(part)
        if reciprocal:
            tensor = tensor.reciprocal()
        elif part == "scale" and expected[part].dtype == torch.uint8:
            tensor = _as_e8m0(name, tensor)
        elif part == "data" and tensor.element_size() != 1:
            raise RecipeError(
                f"{name} is {tensor.dtype}, but the checkpoint's quantization_config says {entry.format}. "
                "Correct its ignore list, or start from the BF16 checkpoint."
            )
        elif part == "data" and tensor.dtype == torch.int8:
            tensor = tensor.view(torch.uint8)
        stack = tensor.reshape(1, *(tensor.shape if expected[part].shape else ()))
        for spelled, (converted,) in dialect.spell_part(entry, part, stack).items():
            yield name.removesuffix(leaf) + spelled.rpartition(".")[2], converted
    for (module, member), parts in arrived.items():
        yield from _completed(entries[module], member, parts, dialect)


def _completed(entry: Entry, member: int, arrived: set[str], dialect: Dialect) -> Iterator[tuple[str, torch.Tensor]]:
    """The activation scale that a weight-only checkpoint lacks. Raises if any other part of the matrix is missing."""
    for part in entry.parts:
        if part.name in arrived:
            continue
        if part.name != "input_scale":
            raise RecipeError(
                f"The checkpoint holds {entry.member_name(member)} in {entry.format}, but without its `{part.name}`. "
                "Download or export it again."
            )
        default = torch.full((1,), DEFAULT_INPUT_SCALE, dtype=part.dtype, device="cpu")
        yield from members(dialect.spell_part(entry, part.name, default), member)


def _as_e8m0(name: str, scale: torch.Tensor) -> torch.Tensor:
    if scale.element_size() == 1:
        return scale.view(torch.uint8)
    exponents = scale.to(torch.float8_e8m0fnu)
    if not torch.equal(exponents.float(), scale.float()):
        raise RecipeError(f"{name} holds scales that are not powers of two, so it is not MXFP8. Start from BF16.")
    return exponents.view(torch.uint8)
