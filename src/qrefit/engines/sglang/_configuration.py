"""The effective configuration: the recipe, over the user's overrides, over the checkpoint's own."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qrefit._dialects import read_config
from qrefit._errors import RecipeError
from qrefit._manifest import Entry, Manifest
from qrefit._manifest.config_checks import check_config
from qrefit._manifest.locate import model_config
from qrefit._recipe import Recipe
from qrefit.engines._stated import allowing_unused_patterns
from qrefit.engines.sglang._settings import KEY, kernels_of

QUANTIZATION = "quantization_config"
# For each format, the values of SGLang's `quantization` argument that may mean it.
METHODS = {
    "fp8": ("fp8",),
    "mxfp8": ("mxfp8", "fp8", "compressed-tensors"),
    "mxfp4": ("mxfp4", "compressed-tensors"),
    "nvfp4": ("modelopt_fp4", "modelopt", "compressed-tensors"),
    "int4": ("compressed-tensors",),
}


def read_overrides(given: Any) -> dict[str, Any]:
    """`json_model_override_args`, given as JSON text or as a mapping."""
    try:
        text = given if isinstance(given, str) else json.dumps({} if given is None else given, default=dict)
        overrides = json.loads(text.lstrip("\ufeff").strip() or "{}")
        if not isinstance(overrides, dict):
            raise ValueError(f"it is a {type(overrides).__name__}")
    except (TypeError, ValueError, RecursionError) as error:
        raise RecipeError(f"json_model_override_args is not a JSON object ({error}). Write it as {{...}}.") from None
    try:
        check_config(overrides)
    except RecipeError as error:
        raise RecipeError(f"In json_model_override_args, {str(error).partition('. Repair')[0]}. Correct it.") from None
    return overrides


def served_manifest(
    model: str | os.PathLike[str], overrides: Mapping[str, Any], recipe: Recipe, revision: str | None = None
) -> Manifest:
    """The manifest of the model that SGLang builds from this checkpoint under these overrides."""
    changes = {key: value for key, value in overrides.items() if key not in (QUANTIZATION, KEY)}
    config = model_config(model, revision)
    for key, value in changes.items():
        nested = key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
        config[key] = config[key] | value if nested else value
    manifest = Manifest.resolve(model, recipe, revision=revision, config=config)
    settings = overrides.get(KEY, {})
    with allowing_unused_patterns():
        return replace(manifest.keeping_wide(settings.get("wide", {})), kernels=kernels_of(settings))


def stated_recipe(quantization_config: Any, entries: Sequence[Entry] = ()) -> Recipe | None:
    """The recipe that a configuration stands for, or None if it is none of our formats."""
    recipe = read_config(quantization_config, entries)
    if recipe is None or "nvfp4" in (recipe.linear, recipe.moe):
        return recipe
    # For the other formats SGLang's back end decides about activations, whatever the configuration says.
    return replace(recipe, activations=True)


def apply_stated(manifest: Manifest, recipe: Recipe) -> Manifest:
    with allowing_unused_patterns():
        return manifest.with_recipe(recipe).keeping_wide(manifest.wide)


def as_stated(manifest: Manifest, quantization_config: Any) -> Manifest:
    """The model in the formats that a configuration states. Without any that qrefit knows, it has none."""
    recipe = stated_recipe(quantization_config, manifest.entries) or Recipe()
    return apply_stated(replace(manifest, wide={}), recipe)
