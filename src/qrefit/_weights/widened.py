"""A checkpoint in block FP8 as the source of weights, for models that are published in nothing else."""

import os
import warnings
from functools import cached_property
from typing import Any

import torch

from qrefit._dialects import read_config
from qrefit._errors import QrefitError
from qrefit._formats import FORMATS, QuantizedTensor
from qrefit._manifest.architecture import compute_dtype
from qrefit._manifest.inventory import Shapes, block_scales, widened
from qrefit._manifest.locate import quantization_of, without_quantization
from qrefit._recipe import Recipe
from qrefit._weights.checkpoint import Checkpoint


def is_block_fp8(quantization_config: Any) -> bool:
    recipe = read_config(quantization_config)
    return recipe is not None and {recipe.linear, recipe.moe} <= {"fp8", None}


def is_source_for(quantization_config: Any, recipe: Recipe) -> bool:
    """Whether a checkpoint in this format is widened, so as to get the recipe's."""
    return is_block_fp8(quantization_config) and bool({recipe.linear, recipe.moe} - {"fp8", None})


def open_source(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """The checkpoint, with its weights in full precision if they are stored in block FP8."""
    checkpoint = Checkpoint(model, revision)
    if not (checkpoint.folder / "config.json").exists() or not is_block_fp8(quantization_of(checkpoint.config)):
        return checkpoint
    warnings.warn(
        f"{model} is in FP8, so its weights have been rounded once already. Prefer a BF16 checkpoint, if there is one.",
        stacklevel=2,
    )
    return Widened(checkpoint.folder)


class Widened(Checkpoint):
    """A checkpoint in block FP8, read as if it were in full precision."""

    def __init__(self, folder: os.PathLike[str]) -> None:
        super().__init__(folder)
        stored = {name: (place.shape, place.dtype) for name, place in self._places.items()}
        self._dtype = compute_dtype(self.config)
        self._shapes = widened(stored, self._dtype)
        self._scales = {name: self._places.pop(scale) for name, scale in block_scales(stored).items()}
        for name, (_, dtype) in self._shapes.items():
            if dtype == torch.float8_e4m3fn:
                raise QrefitError(f"{folder} lacks a scale for each block of {name}. Download the model again.")

    @cached_property
    def config(self) -> dict[str, Any]:
        return without_quantization(self._read_config())

    @cached_property
    def shapes(self) -> Shapes:
        return self._shapes

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = super().__getitem__(name)
        if name not in self._scales:
            return tensor
        scale = self._read(name, self._scales[name])
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        return FORMATS["fp8"].dequantize(QuantizedTensor("fp8", tensor, scale.float())).to(self._dtype)
