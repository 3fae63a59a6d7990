"""Recipe files: the short form, and the recipe inside a verl configuration."""

import difflib
import os
from collections.abc import Mapping
from typing import Any

from qrefit._errors import RecipeError
from qrefit._recipe.bounded_yaml import read_yaml
from qrefit._recipe.patterns import checked_patterns

_SETTINGS = ("linear", "moe", "ignore", "scale_rule", "activations", "frozen", "group_size")
# The formats of (linear, moe) that each of verl's QAT modes trains with.
_QAT_MODES = {
    "fp8": ("fp8", "fp8"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "mxfp4": (None, "mxfp4"),
    "nvfp4": (None, "nvfp4"),
    "int4": (None, "int4"),
    "w4a16": ("nvfp4", "nvfp4"),
    "w4a4": ("nvfp4", "nvfp4"),
    "mxfp4_mxfp8": ("mxfp8", "mxfp4"),
}
_QAT_BLOCKS = ("actor.megatron.qat", "actor.fsdp_config.qat", "actor.qat")


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A file's recipe, as `Recipe._from_dict` takes it."""
    document = read_yaml(path)
    if not isinstance(document, dict) or not document:
        raise RecipeError("The file holds no settings. Write lines such as `linear: fp8` and `moe: mxfp4`.")
    document = _section(document, "the file")
    if "actor_rollout_ref" in document:
        return verl_settings(document["actor_rollout_ref"])
    if list(document) == ["quantization"]:
        return _quantization(document["quantization"])
    return _quantization(document)


def verl_settings(actor_rollout_ref: object) -> dict[str, Any]:
    """The recipe in that section of a verl configuration, with the coverage of its `qat` block."""
    root = _section(actor_rollout_ref, "actor_rollout_ref")
    rollout = _descend(root, "rollout")
    if "quantization" not in rollout:
        raise RecipeError(
            "`actor_rollout_ref.rollout.quantization` is missing. Add it, with null for a full-precision rollout."
        )
    settings = _quantization(rollout["quantization"])
    for path in _QAT_BLOCKS:
        block = _descend(root, path)
        if "enabled" in block:
            raise RecipeError(f"`{path}.enabled` is no setting. Write `enable`.")
        enabled = block.get("enable", False)
        if not isinstance(enabled, bool):
            raise RecipeError(f"`{path}.enable` is {repr(enabled)[:80]}. Write true or false, without quotes.")
        if enabled:
            mode = str(block.get("mode")).strip().lower()
            modes = _QAT_MODES | {"rollout": (settings.get("linear"), settings.get("moe"))}
            if mode not in modes:
                raise RecipeError(f"`{path}.mode` is {mode[:80]!r}. Write one of {', '.join(modes)}.")
            linear, moe = modes[mode]
            ignore = checked_patterns(f"{path}.ignore_patterns", block.get("ignore_patterns"))
            qat = {"linear": linear, "moe": moe, "ignore": ignore}
            if mode in ("w4a16", "w4a4"):  # verl's own modes, which also decide about its rollout.
                settings |= qat if rollout["quantization"] in (None, {}) else {}
                settings.setdefault("activations", mode == "w4a4")
            if "int4" in (linear, moe) and settings.get("group_size"):
                qat["group_size"] = settings["group_size"]
            if settings.setdefault("qat", qat) != qat:
                raise RecipeError(f"`{path}` contradicts another `qat` block that is enabled. Keep one.")
    return settings


def _quantization(value: object) -> dict[str, Any]:
    if value is None or isinstance(value, str):
        return {"linear": value, "moe": value}
    settings = _section(value, "quantization")
    for key in settings:
        if key not in _SETTINGS:
            close = difflib.get_close_matches(key, _SETTINGS, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else f"The settings are {', '.join(_SETTINGS)}."
            raise RecipeError(f"`{key[:80]}` is no setting of a recipe. {remedy}")
    return {key: value for key, value in settings.items() if value is not None}


def _descend(section: dict[str, Any], path: str) -> dict[str, Any]:
    for key in path.split("."):
        section = _section(section.get(key), key)
    return section


def _section(value: object, name: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise RecipeError(f"`{name}` is a {type(value).__name__}. Write it as `key: value` lines.")
    section = {}
    for spelling, item in value.items():
        key = str(spelling).strip().lower().replace("-", "_")
        if key in section:
            raise RecipeError(f"`{key[:80]}` is set twice in {name}. Keep one.")
        section[key] = item
    return section
