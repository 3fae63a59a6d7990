"""From a recipe to SGLang's arguments. Nothing here imports SGLang."""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qrefit._dialects import SGLangDialect, cache_settings, why_foreign
from qrefit._errors import RecipeError
from qrefit._folders import pinned
from qrefit._formats import FORMATS
from qrefit._manifest import Manifest
from qrefit._manifest.locate import MODELOPT_FILE, model_config, quantization_of
from qrefit._recipe import Recipe
from qrefit._recipe.activations import FLOAT_SCALES, Activations
from qrefit._weights.widened import is_source_for
from qrefit.engines._stated import allowing_unused_patterns, require_same_formats
from qrefit.engines.sglang._backends import FP4_GEMM, FP8_GEMM, MOE, choose_backends
from qrefit.engines.sglang._configuration import (
    METHODS,
    QUANTIZATION,
    apply_stated,
    as_stated,
    read_overrides,
    served_manifest,
    stated_recipe,
)
from qrefit.engines.sglang._drafts import draft_arguments
from qrefit.engines.sglang._fit import fitted
from qrefit.engines.sglang._ignore import quantization_config
from qrefit.engines.sglang._models import check_model, refuse_mixed_formats, refuse_own_stacks, shared_expert_arguments
from qrefit.engines.sglang._settings import KEY, LOADER, Settings
from qrefit.engines.sglang._target import Target, find_target, is_old
from qrefit.engines.sglang._unsupported import refuse_unsupported

OVERRIDES = "json_model_override_args"
_CHECKPOINT = "The checkpoint"
_REMEDIES = {
    OVERRIDES: "Leave out its quantization_config, or the recipe.",
    _CHECKPOINT: "Start from the BF16 checkpoint, or with load_format='dummy' and a first sync.",
}
_DTYPES = {"bfloat16": "bfloat16", "float16": "float16", "half": "float16"}


def launch_args(
    model: str | os.PathLike[str],
    recipe: Recipe | None = None,
    *,
    capability: tuple[int, int] | None = None,
    version: str | None = None,
    **server_args: Any,
) -> dict[str, Any]:
    """Keywords for an `sglang.Engine` that qrefit can refit: `sglang.Engine(**launch_args(model, recipe))`.

    Args:
        model: A checkpoint's folder, or a hub id. A checkpoint in BF16 or FP8 gets the recipe's formats as it loads.
        recipe: Without one, the `quantization_config` in `json_model_override_args` or in the checkpoint decides. If
            that is INT4, gpt-oss's MXFP4 or none of qrefit's formats, it warns and adds no argument.
        capability: The GPU's, such as `(10, 0)`. By default that of this host's GPU.
        version: SGLang's. By default the installed one, else 1.0.1.
        server_args: SGLang's own arguments. A back end chosen here is kept if it can be refitted. `revision` picks a
            hub model's branch, tag or commit.

    Raises:
        RecipeError: For whatever this version or GPU cannot run or refit. Nothing has been loaded by then.
    """
    if not isinstance(model, str | os.PathLike):
        raise RecipeError(f"SGLang loads a folder or a hub id, not a {type(model).__name__}. Save the model first.")
    if not isinstance(recipe, Recipe | None):
        raise RecipeError(f"The recipe is a {type(recipe).__name__}. Pass a qrefit.Recipe, or Recipe.load(path).")
    _check_kinds(server_args)
    path = pinned(model)  # Each rank opens the folder by itself, and a link such as `latest` may move meanwhile.
    if pinned(server_args.pop("model_path", None) or path) != path:
        raise RecipeError(f"model_path names another model than {path}. Leave it out.")
    arguments = {"model_path": path, **server_args}
    if path != os.path.expanduser(model) and not arguments.get("served_model_name"):
        arguments["served_model_name"] = os.fspath(model)
    overrides = read_overrides(arguments.get(OVERRIDES))
    overrides.pop(KEY, None)  # From an earlier call, whose result is passed in again.
    revision = arguments.get("revision")
    config = model_config(path, revision)

    # Dummy weights never read the checkpoint's tensors, so any other format may replace theirs.
    stored = quantization_of(config)
    on_disk = None if arguments.get("load_format") == "dummy" else stored
    overridden = quantization_of({"model_type": config.get("model_type")} | overrides)
    asked = overridden or stored
    method = str(arguments.get("quantization") or "").lower()
    if foreign := _foreign(asked, on_disk, method, recipe):
        if recipe is None or not (recipe.linear or recipe.moe):
            return _passed_through(arguments, f"{foreign}, which is none of qrefit's formats.")
        if overridden or on_disk or method:
            raise RecipeError(
                f"The recipe cannot apply, because {foreign}, which is none of qrefit's formats. "
                "Start from the BF16 checkpoint without it, or leave out the recipe."
            )

    if not (recipe and (recipe.linear or recipe.moe)) and (format := _needing_a_recipe(asked)):
        reason = f"it is in {format.upper()}, and there is no recipe. Give one, such as moe={format!r}."
        return _passed_through(arguments, reason)

    refuse_unsupported(arguments, version, pauses_stages=not is_old(version))
    arguments |= _settle_dtype(config, overrides, arguments)
    if widens := bool(recipe and is_source_for(on_disk, recipe)):
        on_disk = None
    # With `moe`, the manifest has entries for the experts of transposed stacks.
    fallback = Recipe(moe=held.moe) if (held := stated_recipe(asked)) else Recipe(method or None, method or None)
    served = served_manifest(path, overrides, recipe or fallback, revision)
    refuse_own_stacks(served)
    stated_in = {OVERRIDES: recipe and overridden, _CHECKPOINT: on_disk}
    manifest = _effective_manifest(served, None if recipe else asked, stated_in, arguments, old=is_old(version))
    if manifest.in_memory.transposed:  # Which stacks are split follows from `ignore`, as the engine will find.
        with allowing_unused_patterns():
            manifest = served_manifest(path, overrides | {KEY: {"wide": manifest.wide}}, manifest.recipe, revision)
    refuse_mixed_formats(manifest)
    formats = {FORMATS[entry.format].family for entry in manifest.entries if entry.format}
    if widens and not formats:
        raise RecipeError("The checkpoint is in FP8, and the recipe quantizes no layer of it. `qrefit plan` says why.")
    if method and not any(method in METHODS[format] for format in formats):
        raise RecipeError(f"quantization={method!r} contradicts the recipe, which decides. Leave it out.")
    arguments.pop("quantization", None)

    target = find_target(version, capability, arguments.get("device"), quantized=bool(formats))
    backends = choose_backends(manifest, target, arguments)
    check_model(manifest, target, mxfp8_as_fp8=backends.mxfp8_as_fp8)
    if backends.rounds_fp8_scales:
        manifest = _with_power_of_two_scales(manifest, target)
    if manifest.recipe.activations:
        # Trainers that do not read the manifest's `kernels` go by this, and know only these two values.
        stated: Activations = FLOAT_SCALES if backends.mxfp8_as_fp8 else True
        if stated != manifest.recipe.activations:
            manifest = apply_stated(manifest, manifest.recipe._with_activations(stated))
    kernels = backends.activations(manifest.recipe)

    if quantization := quantization_config(manifest, SGLangDialect(mxfp8_as_fp8=backends.mxfp8_as_fp8)):
        overrides[QUANTIZATION] = quantization | cache_settings(asked)
    elif stored and "quantization" in stored:
        raise RecipeError(f"SGLang would follow {MODELOPT_FILE}, where the recipe has no format. Remove that file.")
    elif stored:
        overrides[QUANTIZATION] = None
    if formats == {"nvfp4"} and target.family >= 10:
        arguments["quantization"] = "modelopt_fp4"  # SGLang goes by this when it picks the experts' back end.
    for_draft, wide_draft = draft_arguments(manifest, arguments, widens=widens)
    settings = Settings(
        recipe=manifest.recipe,
        digest=manifest.digest,
        mxfp8_as_fp8=backends.mxfp8_as_fp8,
        prequantized=bool(on_disk),
        weight_only=backends.weight_only,
        kernels=None if kernels == manifest.recipe.activations else kernels,
        wide_draft=wide_draft,
        wide=manifest.wide,
    )
    loaders = arguments.get("custom_weight_loader") or []
    return {
        "weight_version": "0",
        **arguments,
        **backends.arguments,
        **for_draft,
        **shared_expert_arguments(manifest, arguments),
        OVERRIDES: json.dumps(overrides | {KEY: settings.to_json()}),
        "custom_weight_loader": list(dict.fromkeys([*([loaders] if isinstance(loaders, str) else loaders), LOADER])),
    }


def _passed_through(arguments: dict[str, Any], reason: str) -> dict[str, Any]:
    warnings.warn(f"SGLang will serve this model, and qrefit cannot refit it: {reason}", stacklevel=3)
    return arguments


def _needing_a_recipe(asked: Any) -> str | None:
    """The format, if it is one that earlier releases left to SGLang. Programs rely on that."""
    if (held := stated_recipe(asked)) is None:
        return None
    if "int4" in (held.linear, held.moe):
        return "int4"
    return "mxfp4" if asked.get("quant_method") == "mxfp4" else None


def _check_kinds(server_args: Mapping[str, Any]) -> None:
    """For the arguments that qrefit reads as text. SGLang checks the others."""
    for name in ("model_path", "revision", "load_format", "moe_a2a_backend", MOE, FP8_GEMM, FP4_GEMM):
        if not isinstance(value := server_args.get(name), str | os.PathLike | None):
            raise RecipeError(f"{name} must be text, not {repr(value)[:60]}.")
    loaders = server_args.get("custom_weight_loader") or []
    if not isinstance(loaders, str | list | tuple) or not all(isinstance(each, str) for each in loaders):
        raise RecipeError(f"custom_weight_loader must be a list of dotted paths, not {repr(loaders)[:60]}.")


def _foreign(asked: Any, on_disk: Any, method: str, recipe: Recipe | None) -> str | None:
    """Why this engine is for SGLang alone to quantize, if it is."""
    for where, config in (("the checkpoint holds", on_disk), ("the configuration asks for", asked)):
        if config and (field := why_foreign(config)):
            name = config.get("quant_method") if isinstance(config, Mapping) else None
            return f"{where} {name or 'an unknown'} quantization, whose {field}"
    ours = any(method in names for names in METHODS.values()) if asked or recipe else method in ("fp8", "mxfp8")
    return f"quantization={method!r} is asked for" if method and not ours else None


def _settle_dtype(config: Mapping[str, Any], overrides: dict[str, Any], arguments: Mapping[str, Any]) -> dict[str, str]:
    """Makes engine and manifest compute in one dtype. Left to itself, SGLang takes float16 for a float32 checkpoint."""
    sections = (overrides, config, config.get("text_config") or {})
    stated = next((name for each in sections if (name := each.get("dtype") or each.get("torch_dtype"))), None)
    chosen = str(arguments.get("dtype") or "auto").lower().removeprefix("torch.")
    if chosen == "auto":
        return {} if stated in _DTYPES else {"dtype": "bfloat16"}
    if chosen not in _DTYPES:
        raise RecipeError(f"qrefit sends weights as bfloat16 or float16, not for dtype={chosen!r}. Leave it out.")
    if _DTYPES[chosen] != _DTYPES.get(str(stated), "bfloat16"):
        overrides["dtype"] = _DTYPES[chosen]
    return {}


def _effective_manifest(
    served: Manifest, asked: Any, stated: Mapping[str, Any], arguments: Mapping[str, Any], *, old: bool
) -> Manifest:
    """`asked` is the configuration that decides, if no recipe does. The result agrees with all those in `stated`."""
    manifest = as_stated(served, asked) if asked else served
    others = {where: manifest if each is asked else as_stated(served, each) for where, each in stated.items() if each}
    fixed = {entry.name for other in others.values() for entry in other.entries if entry.format}
    manifest = fitted(manifest, arguments, old=old, fixed=fixed)
    for where, other in others.items():
        require_same_formats(manifest, other, where, _REMEDIES[where])
    return manifest


def _with_power_of_two_scales(manifest: Manifest, target: Target) -> Manifest:
    rule = manifest.recipe.scale_rule
    if rule == "round_up":
        return manifest
    cause = f"DeepGEMM in {target} requantizes FP8 to scales that are powers of two"
    if rule is not None:
        raise RecipeError(
            f"{cause}, so it would not serve scale_rule={rule!r}. Use scale_rule='round_up', or switch DeepGEMM off "
            "with SGLANG_ENABLE_JIT_DEEPGEMM=0."
        )
    warnings.warn(
        f"{cause}, so this engine's recipe has scale_rule='round_up'. Give the trainer's recipe that rule too: "
        "connect refuses one without it.",
        stacklevel=3,
    )
    return apply_stated(manifest, replace(manifest.recipe, scale_rule="round_up"))
