"""From a recipe to vLLM's arguments. Nothing here imports vLLM."""

import os
from collections.abc import Mapping
from typing import Any

from qrefit._dialects import get_dialect
from qrefit._dialects.gpt_oss import has_quantized_experts
from qrefit._errors import RecipeError
from qrefit._folders import pinned
from qrefit._manifest import Manifest
from qrefit._manifest.locate import model_config
from qrefit._recipe import Recipe
from qrefit.engines._vllm import INTERNALS, NAME
from qrefit.engines._vllm.unsupported import refuse_arguments

DIALECT = get_dialect("compressed-tensors")


def _dtype(config: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """The dtype that the manifest's tensors are sent in."""
    sections = (config, config.get("text_config") or {})
    stated = next((name for each in sections if (name := each.get("dtype") or each.get("torch_dtype"))), None)
    dtype = "float16" if stated == "float16" else "bfloat16"
    if {"half": "float16"}.get(chosen := given.get("dtype") or "auto", chosen) not in ("auto", dtype):
        raise RecipeError(f"This checkpoint's weights are sent as {dtype}, not as {chosen}. Leave out --dtype.")
    return dtype


def _commit(model: str, revision: str | None) -> str | None:
    """The commit that a hub model's branch is at now, so that all workers read one checkpoint though it moves."""
    if os.path.exists(model):
        return None
    from huggingface_hub import try_to_load_from_cache

    model_config(model, revision)  # It brings the cache up to date, and reports a wrong name.
    file = try_to_load_from_cache(model, "config.json", revision=revision)
    return os.path.basename(os.path.dirname(file)) if isinstance(file, str) else revision


def engine_args(model: str | os.PathLike[str], recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """What to lay over the user's own arguments, `given`. Raises RecipeError for what cannot be refitted."""
    refuse_arguments(given)
    path = pinned(model)
    revision = _commit(path, given.get("revision"))
    config = model_config(path, revision)
    if any(each.get("quantization_config") for each in (config, config.get("text_config") or {})):
        raise RecipeError(f"{path} is already quantized. With vLLM, start from the BF16 checkpoint and a recipe.")
    manifest = Manifest.resolve(path, recipe, revision=revision, config=config)
    if has_quantized_experts(manifest):
        raise RecipeError("qrefit cannot refit gpt-oss's quantized experts on vLLM. Leave `moe` out, or use SGLang.")
    quantization = DIALECT.quantization_config(manifest)
    settings = {"model": path, "revision": revision, "recipe": manifest.recipe._to_dict(), "digest": manifest.digest}
    return {
        "model": path,
        "served_model_name": given.get("served_model_name") or [os.path.expanduser(model)],
        "dtype": _dtype(config, given),
        "hf_overrides": {"quantization_config": quantization} if quantization else {},
        "load_format": NAME,
        "model_loader_extra_config": settings,
        "weight_transfer_config": {"backend": NAME},
        "worker_extension_cls": f"{INTERNALS}.WorkerCalls",
    }
