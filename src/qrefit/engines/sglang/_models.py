"""What particular model files of SGLang cannot do with particular formats."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from qrefit._errors import RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest import Manifest
from qrefit._recipe import Patterns
from qrefit.engines.sglang._splits import leaf_of
from qrefit.engines.sglang._target import Target


@dataclass(frozen=True)
class _BuiltWide:
    """Modules that one of SGLang's model files never quantizes, though other engines do."""

    model_type: str  # An expression.
    modules: tuple[str, ...]
    format: str | None = None  # None for every format.
    only_old: bool = False


_BUILT_WIDE = (
    _BuiltWide("olmo", ("self_attn",)),
    _BuiltWide("step3p[57].*", ("g_proj",)),
    _BuiltWide("laguna", ("g_proj",), only_old=True),
    _BuiltWide("qwen3_next", ("self_attn.[qkv]_proj",), "nvfp4"),
    _BuiltWide("qwen3_5.*", ("self_attn", "linear_attn"), "nvfp4", only_old=True),
)


def refuse_mixed_formats(manifest: Manifest) -> None:
    formats = {entry.role: entry.format for entry in manifest.entries if entry.format}
    linear, moe = formats.get("linear"), formats.get("expert")
    if linear and moe and linear != moe:
        raise RecipeError(
            f"SGLang cannot serve `linear: {linear.upper()}` with `moe: {moe.upper()}`: an engine has one "
            "quantization method. Use BF16 dense layers (`linear: null`), or vLLM."
        )


def check_model(manifest: Manifest, target: Target, *, mxfp8_as_fp8: bool) -> None:
    model_type = str((manifest.config or {}).get("model_type"))
    formats = {(leaf_of(entry), entry.format) for entry in manifest.entries}
    quantized = [entry for entry in manifest.entries if entry.format]
    names = {entry.name for entry in quantized}
    if model_type.startswith("granitemoe") and any(e.role == "expert" and e.format == "mxfp4" for e in quantized):
        raise RecipeError(
            "SGLang's Granite-MoE does not take MXFP4 experts in the form that its other models do. "
            "Use moe='nvfp4', or one of the FP8 formats."
        )
    if model_type == "mixtral" and {e.format for e in quantized} & ({"nvfp4"} if mxfp8_as_fp8 else {"nvfp4", "mxfp8"}):
        raise RecipeError(
            f"With this format {target} builds Mixtral without its fused expert kernels. Use fp8, or moe='mxfp4'."
        )
    if any(FORMATS[str(e.format)].scale_dtype == torch.bfloat16 != e.dtype for e in quantized):
        raise RecipeError("SGLang would round INT4's BF16 scales to float16. Use dtype='bfloat16'.")
    for entry in quantized:
        down = entry.name.replace("shared_experts.gate_proj", "shared_experts.down_proj")
        if down != entry.name and entry.format in ("fp8", "mxfp8") and down not in names:
            raise RecipeError(
                f"SGLang needs all of a shared expert in one format, but {down} is left out. "
                "Ignore `shared_experts` as a whole, or none of it."
            )
    if any(leaf == "kv_b_proj" and format and FORMATS[format].element.per_byte == 2 for leaf, format in formats):
        raise RecipeError(
            "SGLang cannot derive its absorbed attention matrices from a 4-bit kv_b_proj. "
            "Add 'kv_b_proj' to the recipe's ignore."
        )
    if ("kv_b_proj", "mxfp8") in formats:
        warnings.warn(
            f"{target} requantizes its absorbed attention matrices from MXFP8 to one scale a tensor, which QAT does "
            "not repeat. Add 'kv_b_proj' to the recipe's ignore.",
            stacklevel=3,
        )
    if any(entry.name.endswith("lm_head.bias") for entry in manifest.entries):
        warnings.warn(
            f"{target} loads lm_head.bias and, in GPT-J and Phi, never adds it to the logits. Run link.check before "
            "you train on this engine's rollouts.",
            stacklevel=3,
        )
    for wide in _BUILT_WIDE:
        if re.fullmatch(wide.model_type, model_type) and (target.old or not wide.only_old):
            patterns = Patterns(wide.modules)
            for entry in quantized:
                if wide.format in (None, entry.format) and patterns.find(entry.name):
                    raise RecipeError(
                        f"{target} builds {entry.name} unquantized, where the recipe asks for {entry.format}. "
                        f"Add {' and '.join(map(repr, wide.modules))} to the recipe's ignore."
                    )


def shared_expert_arguments(manifest: Manifest, server_args: Mapping[str, Any]) -> dict[str, Any]:
    """SGLang may load a shared expert as one more routed expert, and 0.5.12 does so even into another format."""
    routed = {entry.layer: entry.format for entry in manifest.entries if entry.role == "expert"}
    shared = (entry for entry in manifest.entries if entry.role == "linear" and "shared_expert" in entry.name)
    if all(entry.format == routed.get(entry.layer, entry.format) for entry in shared):
        return {}
    if server_args.get("enforce_shared_experts_fusion"):
        raise RecipeError(
            "enforce_shared_experts_fusion needs shared and routed experts in one format. "
            "Leave it out, or give `linear` and `moe` the same format."
        )
    return {"disable_shared_experts_fusion": True}
