"""What `qrefit plan` shows: a model under a recipe, as its checkpoint stores it, or as an engine would serve it."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from qrefit._dialects import read_config, why_foreign
from qrefit._errors import QrefitError, RecipeError
from qrefit._manifest import Manifest
from qrefit._manifest.locate import model_config, quantization_of
from qrefit._recipe import Recipe
from qrefit.engines._stated import allowing_unused_patterns
from qrefit.engines._vllm.launch import engine_args
from qrefit.engines.sglang._configuration import read_overrides, served_manifest
from qrefit.engines.sglang._fit import fitted
from qrefit.engines.sglang._launch import OVERRIDES, launch_args
from qrefit.engines.sglang._settings import KEY
from qrefit.engines.sglang._target import is_old

_GPUS = {"8.0": "a100", "8.9": "l4 l40s", "9.0": "h20 h100 h200 h800 gh200", "10.0": "b200 gb200", "10.3": "b300 gb300"}
_PLUMBING = ("model_path", "served_model_name", "weight_version", "custom_weight_loader", OVERRIDES)


class Planned(NamedTuple):
    """A manifest, with what else there is to say."""

    manifest: Manifest
    launch: dict[str, Any]  # SGLang's arguments.
    stored: str | None  # A sentence, if the checkpoint is quantized.


def planned(model: str, recipe: Recipe, engine: str | None, gpu: str | None, splits: dict[str, Any]) -> Planned:
    """Splits without an engine are SGLang's, on whichever GPU."""
    engine = (engine or ("sglang" if gpu else "")).strip().lower()
    if engine not in ("", "sglang", "vllm"):
        raise QrefitError(f"--engine is {engine[:60]!r}. Write sglang or vllm.")
    if engine == "vllm" and (gpu or splits):
        raise QrefitError("A GPU and splits are planned only for SGLang. Leave them out, or --engine vllm.")
    quantization = quantization_of(model_config(model))
    manifest = Manifest.resolve(model, recipe)
    stored = _stored(quantization) if quantization else None
    if not (recipe.linear or recipe.moe) and (held := read_config(quantization, manifest.entries)):
        with allowing_unused_patterns():
            manifest = Manifest.resolve(model, replace(held, frozen=recipe.frozen))
    if engine == "vllm":
        engine_args(model, recipe, {})
    elif engine:
        given = manifest.recipe if manifest.recipe.linear or manifest.recipe.moe else None
        arguments = launch_args(model, given, capability=_capability(gpu) if gpu else None, **splits)
        overrides = read_overrides(arguments.get(OVERRIDES))
        if KEY not in overrides:
            raise RecipeError(f"{stored} SGLang would serve it, and qrefit could not refit it.")
        manifest = served_manifest(model, overrides, Recipe._from_dict(overrides[KEY]["recipe"]))
        return Planned(manifest, {name: value for name, value in arguments.items() if name not in _PLUMBING}, stored)
    elif splits:
        manifest = fitted(manifest, splits, old=is_old(None))
    return Planned(manifest, {}, stored)


def _stored(quantization: Any) -> str:
    if (held := read_config(quantization)) is None:
        return f"The checkpoint is quantized in none of qrefit's formats, since {why_foreign(quantization)}."
    formats = " and ".join(dict.fromkeys(filter(None, (held.linear, held.moe))))
    return f"The checkpoint is stored in {formats}."


def _capability(gpu: str) -> tuple[int, int]:
    name = gpu.strip().lower()
    name = next((capability for capability, names in _GPUS.items() if name in names.split()), name)
    if not (numbers := re.fullmatch(r"([0-9]{1,2})\.([0-9])", name)):
        names = ", ".join(" ".join(_GPUS.values()).split())
        raise QrefitError(f"--gpu is {gpu[:60]!r}. Write a compute capability such as 9.0, or one of {names}.")
    return int(numbers[1]), int(numbers[2])
