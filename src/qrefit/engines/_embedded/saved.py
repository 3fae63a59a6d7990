"""Reads a checkpoint that is quantized already, in any of the dialects that `save` writes."""

from collections.abc import Iterator

import torch

from qrefit._dialects import read_config
from qrefit._dialects.dialect import Tensors
from qrefit._dialects.gpt_oss import own_dialect
from qrefit._errors import QrefitError, RecipeError
from qrefit._manifest import Entry, Manifest
from qrefit._manifest.entry import DEFAULT_INPUT_SCALE, Part
from qrefit._manifest.locate import quantization_of
from qrefit._weights import Checkpoint

# What each part may be called within its module.
_LEAVES = {
    "data": ("weight", "weight_packed"),
    "scale": ("weight_scale", "weight_scale_inv"),
    "global_scale": ("weight_scale_2", "weight_global_scale"),
    "input_scale": ("input_scale", "input_global_scale"),
}


def saved_runs(manifest: Manifest, checkpoint: Checkpoint) -> Iterator[tuple[Entry, int, Tensors]]:
    """As `quantized_runs`, but the bytes are the checkpoint's. They must be in the formats of the manifest."""
    saved = read_config(quantization_of(checkpoint.config))
    if saved is None:
        raise RecipeError(f"{checkpoint.folder} is quantized in none of qrefit's formats. Load the BF16 checkpoint.")

    def misfit(cause: str) -> QrefitError:
        return RecipeError(
            f"{checkpoint.folder} is quantized already, and does not fit the recipe: {cause}. Pass the recipe that it "
            f"was saved with (its config.json says {' and '.join(sorted({*filter(None, (saved.linear, saved.moe))}))})"
            ", or load the BF16 checkpoint."
        )

    unread = set(checkpoint)
    missing = {(i, member) for i, e in enumerate(manifest.entries) if e.format is None for member in range(e.count)}
    own = own_dialect(manifest)
    for entry in manifest.entries:
        names = own.spell(entry, dict.fromkeys(("data", "scale"), torch.empty(0))) if own and entry.format else {}
        if names and unread.issuperset(names):
            unread -= set(names)
            blocks, scales = (checkpoint[name] for name in names)
            yield entry, 0, {"data": blocks.flatten(2), "scale": scales}
            continue
        for member in range(entry.count if entry.format else 0):
            module, parts = entry.member_name(member).removesuffix("weight"), {}
            for part in entry.parts:
                name = next((module + leaf for leaf in _LEAVES[part.name] if module + leaf in checkpoint), None)
                if name is not None:
                    unread.discard(name)
                    tensor = _converted(name, checkpoint[name], part)
                elif part.name == "input_scale":
                    tensor = torch.tensor(DEFAULT_INPUT_SCALE, dtype=torch.float32)
                else:
                    raise misfit(f"{module}weight has no {entry.format} {part.name}")
                if (tensor.dtype, tensor.shape) != (part.dtype, part.shape):
                    raise misfit(f"{name} is {tensor.dtype} {list(tensor.shape)}, which is not {entry.format}")
                parts[part.name] = tensor[None]
            yield entry, member, parts

    for name in filter(unread.__contains__, checkpoint):
        if manifest.is_extra(name) or name.endswith(".weight_shape"):
            continue
        source, tensor = manifest.sources.get(name), checkpoint[name]
        if source is None or tensor.shape != source.shape or (tensor.is_floating_point() and tensor.itemsize == 1):
            raise misfit(f"the model has no place for {name}, {tensor.dtype} {list(tensor.shape)}")
        for piece in source.pieces:
            entry = manifest.entries[piece.entry]
            missing -= {(piece.entry, piece.first + member) for member in range(piece.count)}
            yield entry, piece.first, {"data": piece.cut(tensor).to(entry.dtype).reshape(piece.count, *entry.shape)}
    if missing:
        index, member = min(missing)
        name = manifest.entries[index].member_name(member)
        raise QrefitError(f"{checkpoint.folder} lacks {name}. Save or download the model again.")


def _converted(name: str, tensor: torch.Tensor, part: Part) -> torch.Tensor:
    if part.name == "data" and part.dtype == torch.uint8 and tensor.dtype in (torch.int8, torch.int32):
        return tensor.view(torch.uint8)
    if not part.shape and tensor.numel() == 1:
        scalar = tensor.float().reshape(())
        return scalar.reciprocal() if name.endswith("global_scale") else scalar  # compressed-tensors divides.
    if part.name == "scale" and part.dtype == torch.float32 and tensor.dtype in (torch.bfloat16, torch.float16):
        return tensor.float()
    if part.name == "scale" and part.dtype == torch.uint8 and tensor.is_floating_point():
        exponents = tensor.float().to(torch.float8_e8m0fnu)
        if torch.equal(exponents.float(), tensor.float()):
            return exponents.view(torch.uint8)
    return tensor
