"""What vLLM's kernels do to the recipe's numbers: to block FP8 weights, and to activations."""

import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform
from vllm.utils import deep_gemm

from qrefit._errors import RecipeError
from qrefit._recipe import Recipe
from qrefit._recipe.activations import FLOAT_SCALES, Activations, Rounding, joined


def _fp8_rule(recipe: Recipe) -> str | None:
    return recipe._rule("fp8") if "fp8" in (recipe.linear, recipe.moe) else None


def _requantizing_switch() -> tuple[str, Callable[[], bool]]:
    """The variable under which DeepGEMM wants block FP8 scales to be powers of two, and whether it is in force.

    On Blackwell it knows no other scales, so other kernels must take its place.
    """
    if current_platform.is_cuda() and current_platform.has_device_capability(100):
        return "VLLM_USE_DEEP_GEMM", deep_gemm.is_deep_gemm_supported
    return "VLLM_USE_DEEP_GEMM_E8M0", deep_gemm.is_deep_gemm_e8m0_used


def prepare_environment(recipe: Recipe) -> None:
    """Call before vLLM makes its configuration. Workers inherit the variable."""
    if _fp8_rule(recipe) == "amax":
        os.environ.setdefault(_requantizing_switch()[0], "0")


def keep_fp8_weights(recipe: Recipe) -> None:
    """Sees to it that this worker computes with the codes and scales that it is given."""
    name, in_force = _requantizing_switch()
    if _fp8_rule(recipe) == "round_up":
        fp8_utils.requant_weight_ue8m0_inplace = _leave_codes
    elif _fp8_rule(recipe) and in_force():
        raise RecipeError(
            f"With {name}=1, vLLM's DeepGEMM takes only powers of two as block FP8 scales, and would not compute "
            f"with the trainer's numbers. Set {name}=0, or use scale_rule='round_up', whose scales are such."
        )


def _leave_codes(weight: torch.Tensor, scale: torch.Tensor, block_size: Any = None) -> None:
    """Stands for vLLM's requantization, which would round small blocks anew though their scales are powers of two.

    Only the random scales of a rehearsal have a mantissa to clear.
    """
    scale.data.view(torch.int32).bitwise_and_(0x7F800000)


def _rounding(module: nn.Module, recipe: Recipe) -> tuple[str, Rounding] | None:
    """A layer's setting in the recipe, and what its kernel does with activations, if that is known."""
    method: Any = getattr(module, "quant_method", None)
    owner = getattr(module, "scheme", None) or method
    experts = getattr(method, "experts_cls", None)
    dense = getattr(owner, "kernel", None) or getattr(owner, "fp8_linear", None)
    if not (experts or dense) or "Unquantized" in type(method).__name__:
        return None
    setting, kernel = ("moe", experts.__name__) if experts else ("linear", type(dense).__name__)
    if "Humming" in kernel or (format := getattr(recipe, setting)) is None:
        return None
    # One class of experts may run with or without rounding, and then its configuration tells.
    takes_wide = getattr(getattr(method, "moe_quant_config", None), "quant_dtype", "unknown") is None
    if takes_wide or re.search("Marlin|W4A16|EmulationMxfp8Linear", kernel):
        return setting, False
    if format == "fp8" and recipe._rule(format) == "round_up":
        powers = deep_gemm.is_deep_gemm_e8m0_used() and re.search("(?i)DeepGemm|TritonExperts", kernel)
        return setting, True if powers else FLOAT_SCALES
    return setting, True


def activations(model: nn.Module, recipe: Recipe) -> Activations | None:
    """What the kernels that vLLM chose do with activations, if any is known."""
    found = dict(filter(None, (_rounding(module, recipe) for module in model.modules())))
    return joined(found) if found else None
