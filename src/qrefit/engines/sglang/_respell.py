"""Gives a checkpoint that is already quantized, in any dialect, the spelling that the engine was configured for.

SGLang drops names that it does not know without a word, so an MXFP4 checkpoint as compressed-tensors writes it would
otherwise load with all its experts zero.
"""

from collections.abc import Iterable, Iterator

import torch

from qrefit._dialects import SGLangDialect
from qrefit._errors import RecipeError
from qrefit._manifest import Manifest, naming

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
    weights: Iterable[tuple[str, torch.Tensor]], manifest: Manifest, dialect: SGLangDialect
) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors of quantized layers are renamed and converted. All others pass through."""
    entries = {naming.module_of(entry.name): entry for entry in manifest.entries if entry.format}
    for name, tensor in weights:
        template, _ = naming.split_member(name)
        module, _, leaf = template.rpartition(".")
        if module not in entries or leaf not in _PARTS:
            yield name, tensor
            continue
        entry, (part, reciprocal) = entries[module], _PARTS[leaf]
        expected = {each.name: each for each in entry.parts}
        if part not in expected:
            continue
        if reciprocal:
            tensor = tensor.reciprocal()
        elif part == "scale" and expected[part].dtype == torch.uint8:
            tensor = _as_e8m0(name, tensor)
        elif part == "data" and tensor.element_size() != 1:
            raise RecipeError(
                f"{name} is {tensor.dtype}, but the checkpoint's quantization_config says {entry.format}. "
                "Correct its ignore list, or start from the BF16 checkpoint."
            )
        stack = tensor.reshape(1, *(tensor.shape if expected[part].shape else ()))
        for spelled, (converted,) in dialect.spell_part(entry, part, stack).items():
            yield name.removesuffix(leaf) + spelled.rpartition(".")[2], converted


def _as_e8m0(name: str, scale: torch.Tensor) -> torch.Tensor:
    if scale.element_size() == 1:
        return scale.view(torch.uint8)
    exponents = scale.to(torch.float8_e8m0fnu)
    if not torch.equal(exponents.float(), scale.float()):
        raise RecipeError(f"{name} holds scales that are not powers of two, so it is not MXFP8. Start from BF16.")
    return exponents.view(torch.uint8)
