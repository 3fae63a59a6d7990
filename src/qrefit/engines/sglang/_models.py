"""What particular model files of SGLang cannot do with particular formats."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from qrefit._dialects.dialect import formats_of
from qrefit._dialects.gpt_oss import UNREADABLE, has_quantized_experts, own_dialect
from qrefit._dialects.sglang import mixes_fp8_and_mxfp4
from qrefit._errors import RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest import Manifest
from qrefit.engines.sglang._splits import leaf_of
from qrefit.engines.sglang._target import Target


def refuse_mixed_formats(manifest: Manifest) -> None:
    linear, moe = formats_of(manifest)
    if linear and moe and linear != moe and not mixes_fp8_and_mxfp4(manifest):
        raise RecipeError(
            f"SGLang cannot serve `linear: {linear.upper()}` with `moe: {moe.upper()}`: the only two formats "
            "that it mixes are FP8 with MXFP4 experts. Use those, BF16 dense layers (`linear: null`), or vLLM."
        )


def refuse_own_stacks(manifest: Manifest) -> None:
    if stack := next(iter(manifest.in_memory.restacked), None):
        raise RecipeError(
            f"SGLang takes the quantized experts of {stack} only in stacks, and qrefit gives them one by one. "
            "Leave `moe` out, with the BF16 checkpoint, or use another engine."
        )


def check_model(manifest: Manifest, target: Target, *, mxfp8_as_fp8: bool) -> None:
    model_type = str((manifest.config or {}).get("model_type"))
    formats = {(leaf_of(entry), entry.format) for entry in manifest.entries}
    quantized = [entry for entry in manifest.entries if entry.format]
    if model_type.startswith("granitemoe") and any(e.role == "expert" and e.format == "mxfp4" for e in quantized):
        raise RecipeError(
            "SGLang's Granite-MoE does not take MXFP4 experts in the form that its other models do. "
            "Use moe='nvfp4', or one of the FP8 formats."
        )
    if has_quantized_experts(manifest) and not own_dialect(manifest):
        raise RecipeError(f"{UNREADABLE} Use Recipe(moe='mxfp4'), or leave `moe` out.")
    if model_type == "mixtral" and {e.format for e in quantized} & ({"nvfp4"} if mxfp8_as_fp8 else {"nvfp4", "mxfp8"}):
        raise RecipeError(
            f"With this format {target} builds Mixtral without its fused expert kernels. Use fp8, or moe='mxfp4'."
        )
    if any(FORMATS[str(e.format)].scale_dtype == torch.bfloat16 != e.dtype for e in quantized):
        raise RecipeError("SGLang would round INT4's BF16 scales to float16. Use dtype='bfloat16'.")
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
