"""From a recipe to vLLM's arguments. Nothing here imports vLLM."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qrefit._dialects import cache_settings, read_config, why_foreign
from qrefit._dialects.gpt_oss import has_quantized_experts
from qrefit._errors import RecipeError
from qrefit._folders import pinned
from qrefit._manifest import Manifest
from qrefit._manifest.locate import model_config, quantization_of
from qrefit._recipe import Recipe
from qrefit._weights.widened import is_source_for
from qrefit.engines._stated import allowing_unused_patterns, require_same_formats
from qrefit.engines._vllm import NAME
from qrefit.engines._vllm.settings import DIALECT, Settings
from qrefit.engines._vllm.unsupported import refuse_arguments

_FROM_BF16 = "Start from the BF16 checkpoint, or with load_format='dummy', a recipe and a first sync."
_MEMORY_SHARE = 0.9  # By default vLLM 0.35 takes all of the GPU, and a sync needs room for a few layers.


def launch_args(model: str | os.PathLike[str], recipe: Recipe | None = None, **vllm_args: Any) -> dict[str, Any]:
    """Keywords for a vLLM engine that qrefit can refit: `vllm.LLM(**launch_args(model, recipe))`.

    They also suit `AsyncEngineArgs`. What qrefit adds is plain JSON, so it can go on vLLM's command line too.

    Args:
        model: A checkpoint's folder, or a hub id. A checkpoint in BF16 or FP8 gets the recipe's formats as it loads.
        recipe: Without one that has a format, the checkpoint's `quantization_config` decides.
        vllm_args: vLLM's own arguments. With `load_format="dummy"` the engine is blocked until its first sync.
            `revision` picks a hub model's branch, tag or commit.

    Raises:
        RecipeError: For whatever cannot be refitted. Nothing has been loaded by then.
    """
    if not isinstance(model, str | os.PathLike):
        raise RecipeError(f"vLLM loads a folder or a hub id, not a {type(model).__name__}. Save the model first.")
    if not isinstance(recipe, Recipe | None):
        raise RecipeError(f"The recipe is a {type(recipe).__name__}. Pass a qrefit.Recipe, or Recipe.load(path).")
    return vllm_args | engine_args(model, recipe, vllm_args)


def engine_args(model: str | os.PathLike[str], recipe: Recipe | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """What to lay over the user's own arguments, `given`. Raises RecipeError for what cannot be refitted."""
    refuse_arguments(given)
    path, recipe = pinned(model), recipe or Recipe()
    revision = _commit(path, given.get("revision"))
    config = model_config(path, revision)
    stored, dummy = quantization_of(config), given.get("load_format") == "dummy"
    # Frozen tensors never come with a sync, so they are read from the checkpoint even with dummy weights.
    replaced = dummy and bool(recipe.linear or recipe.moe) and not recipe.frozen
    if prequantized := bool(stored) and not replaced and not is_source_for(stored, recipe):
        manifest = _as_stored(path, revision, config, recipe)
    else:
        manifest = Manifest.resolve(path, recipe, revision=revision, config=config)
    if has_quantized_experts(manifest):
        raise RecipeError("qrefit cannot refit gpt-oss's quantized experts on vLLM. Leave `moe` out, or use SGLang.")
    quantization = DIALECT.quantization_config(manifest)
    if stored and not quantization:
        raise RecipeError(f"{path} is quantized, and the recipe quantizes no layer of it. `qrefit plan` says why.")
    settings = Settings(path, revision, manifest.recipe, manifest.digest, prequantized=prequantized, dummy=dummy)
    sized = given.get("gpu_memory_utilization") or given.get("kv_cache_memory_bytes")
    return {
        **({} if sized else {"gpu_memory_utilization": _MEMORY_SHARE}),
        "model": path,
        "served_model_name": given.get("served_model_name") or [os.path.expanduser(model)],
        "dtype": _dtype(config, given),
        "hf_overrides": {"quantization_config": quantization} if quantization else {},
        "load_format": NAME,
        "model_loader_extra_config": settings.to_json(),
        "weight_transfer_config": {"backend": NAME},
    }


def _as_stored(path: str, revision: str | None, config: dict[str, Any], recipe: Recipe) -> Manifest:
    """The manifest for a checkpoint that is loaded in its own formats. A recipe that has formats must agree."""
    stored = quantization_of(config)
    if (held := read_config(stored)) is None:
        raise RecipeError(f"{path} is in none of qrefit's formats, since {why_foreign(stored)}. {_FROM_BF16}")
    if cache := cache_settings(stored):
        raise RecipeError(
            f"{path} has scales for its KV cache ({', '.join(cache)}), which no sync would renew on vLLM. {_FROM_BF16}"
        )
    has_formats = bool(recipe.linear or recipe.moe)
    manifest = Manifest.resolve(path, recipe if has_formats else Recipe(moe=held.moe), revision=revision, config=config)
    held = read_config(stored, manifest.entries) or held  # Now without the layers that its `targets` leave out.
    with allowing_unused_patterns():
        stated = manifest.with_recipe(held)
        if not has_formats:
            manifest = manifest.with_recipe(replace(held, frozen=recipe.frozen)._ignoring(recipe.ignore))
    require_same_formats(manifest, stated, "The checkpoint", _FROM_BF16)
    return manifest


def _dtype(config: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """The dtype that the manifest's tensors are sent in."""
    sections = (config, config.get("text_config") or {})
    stated = next((name for each in sections if (name := each.get("dtype") or each.get("torch_dtype"))), None)
    dtype = "float16" if stated == "float16" else "bfloat16"
    chosen = str(given.get("dtype") or "auto").removeprefix("torch.")
    if {"half": "float16"}.get(chosen, chosen) not in ("auto", dtype):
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
