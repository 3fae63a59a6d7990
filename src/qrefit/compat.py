"""Drop-in replacements for verl's name-based FP8 helpers.

They keep those helpers' faults too: names decide, and a weight that cannot be quantized is passed on as it is. New
code should use `qrefit.export`, which chooses layers from the model and refuses faulty weights.
"""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from qrefit import _kernels
from qrefit._errors import QrefitError, RecipeError
from qrefit._formats import FORMATS, Format, QuantizedTensor
from qrefit._storage import values_of

__all__ = ["quant_weights_by_name", "should_quantize_param"]

_logger = logging.getLogger(__name__)

_SKIPPED = ("embed_tokens", "lm_head", "layernorm", "norm", "ln_", "embeddings", "mlp.gate.weight")
_QUANTIZED = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "fc1", "fc2", "mlp")


def should_quantize_param(name: str) -> bool:
    """Whether the name ends in `.weight` and, in any letter case, looks like that of a projection."""
    lowered = name.lower()
    if not name.endswith(".weight") or any(part in lowered for part in _SKIPPED):
        return False
    return any(part in lowered for part in _QUANTIZED)


def quant_weights_by_name(
    weights: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
    quant_config: Any,
    dtype: torch.dtype = torch.bfloat16,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Lazily yields block FP8 as `name` and `name + "_scale_inv"` for each weight that `should_quantize_param` picks.

    Other tensors pass through. So does a weight that cannot be quantized, after an error in the log.

    Args:
        weights: `(name, tensor)` pairs, or a mapping.
        quant_config: A dict or an object with `weight_block_size`, such as `[128, 128]`.
        dtype: What a weight is cast to before it is quantized.

    Raises:
        RecipeError: `weight_block_size` is missing or malformed. It is a `ValueError`.
    """
    format = dataclasses.replace(FORMATS["fp8"], block=_block_size(quant_config))
    for name, weight in weights.items() if isinstance(weights, Mapping) else weights:
        if not should_quantize_param(name):
            yield name, weight
            continue
        try:
            quantized = _quantize(values_of(weight, name).detach().to(dtype), format, name)
        except Exception as error:
            _logger.error("Failed to quantize %s, which is passed on unquantized: %s", name, error)
            yield name, weight
        else:
            yield name, quantized.data
            yield name + "_scale_inv", quantized.scale


def _block_size(config: Any) -> tuple[int, int]:
    size = (
        config.get("weight_block_size") if isinstance(config, Mapping) else getattr(config, "weight_block_size", None)
    )
    if size is None:
        raise RecipeError("weight_block_size not found in quant_config. Set it, usually to [128, 128].")
    sides = list(size) if isinstance(size, Iterable) else []
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise RecipeError(f"weight_block_size is {size!r}. Give two positive whole numbers, such as [128, 128].")
    return sides[0], sides[1]


def _quantize(weight: torch.Tensor, format: Format, name: str) -> QuantizedTensor:
    if weight.ndim != 2:
        raise QrefitError(f"it has shape {list(weight.shape)}, and is no matrix.")
    if format.block == FORMATS["fp8"].block:
        return _kernels.quantize(weight, FORMATS["fp8"], format.rule(None), name=name)
    # The kernels know only 128 x 128 blocks, and the definition takes any.
    _kernels.check_weight(weight, format, name)
    if not weight.isfinite().all():
        raise _kernels.not_finite(weight, 0, name)
    return format.quantize(weight, format.rule(None))
