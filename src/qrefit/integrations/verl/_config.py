"""What a job's configuration asks of qrefit. Sections may be verl's dataclasses or Hydra's nodes."""

import difflib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from qrefit._errors import RecipeError
from qrefit._recipe import Recipe
from qrefit._recipe.files import verl_settings

DELTA = (
    "qrefit cannot take verl's delta_flush wire format (checkpoint_engine.backend=delta_sharded): it patches single "
    "values in place, and rebuilding a quantized layer needs the complete sequence of buckets. Choose the backend "
    "qrefit, and set rollout.custom.qrefit.delta=true."
)
_OPTIONS: tuple[str, ...] = (
    "bucket_bytes",
    "drain_seconds",
    "in_flight",
    "lease_seconds",
    "on_failure",
    "rollback_on",
    "transport",
)
_OPTIONS += ("staged", "delta", "image_on", "check")
_VERL_BUCKET_MEGABYTES = 2048


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def recipe_of(rollout: Any, actor: Any = None) -> Recipe:
    """The rollout's recipe. Given the `actor` section, it also knows what the `qat` block covers.

    A server has only the copy of that block that verl puts in `rollout`. verl's own modes have a say in its recipe.
    """
    blocks: dict[str, Any] = {"qat": rollout.get("qat")}
    if actor is not None:
        blocks = {engine: {"qat": (actor.get(engine) or {}).get("qat")} for engine in ("megatron", "fsdp_config")}
        blocks["qat"] = actor.get("qat")
    sections = {"rollout": {"quantization": rollout.get("quantization")}, "actor": blocks}
    try:
        settings = verl_settings(_plain(sections))
        if actor is None:
            settings.pop("qat", None)
        return Recipe._from_dict(settings)
    except RecipeError as error:
        raise RecipeError(f"In verl's rollout.quantization or qat block: {error}") from None


def actors_recipe(rollout: Any, actor: Any) -> Recipe:
    """Also tells of what the servers cannot know, since verl does not copy `actor.qat` to them."""
    recipe, served = recipe_of(rollout, actor), recipe_of(rollout)
    remedy = "Move the block to actor.fsdp_config.qat or actor.megatron.qat, or write rollout.quantization out in full."
    if (recipe.linear, recipe.moe) != (served.linear, served.moe):
        raise RecipeError(f"The rollout's formats come from actor.qat, which the servers do not see. {remedy}")
    if recipe.activations != served.activations:
        warnings.warn(f"The servers do not see actor.qat, and may round activations despite it. {remedy}", stacklevel=2)
    return recipe


def _given(rollout: Any) -> Mapping[str, Any]:
    given = (rollout.get("custom") or {}).get("qrefit") or {}
    if not isinstance(given, Mapping):
        raise RecipeError(f"rollout.custom.qrefit is a {type(given).__name__}. Write it as `key: value` lines.")
    for key in given:
        if key not in _OPTIONS:
            close = difflib.get_close_matches(str(key), _OPTIONS, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else f"The options are {', '.join(_OPTIONS)}."
            raise RecipeError(f"`{str(key)[:80]}` is no option of rollout.custom.qrefit. {remedy}")
    return given


def link_options(rollout: Any) -> dict[str, Any]:
    """Keywords for `connect`, which checks their values."""
    given = {key: value for key, value in _given(rollout).items() if key != "check"}
    megabytes = rollout.checkpoint_engine.update_weights_bucket_megabytes
    bucket_bytes = None if megabytes == _VERL_BUCKET_MEGABYTES else int(megabytes) << 20
    # A failed update ends a verl job, so a copy of the previous weights would never be used.
    return {"on_failure": "block", "bucket_bytes": bucket_bytes, **given}


def wants_check(rollout: Any) -> bool | None:
    """None leaves it to qrefit, which checks where it can."""
    wanted = _given(rollout).get("check")
    if not isinstance(wanted, bool | None):
        raise RecipeError(f"rollout.custom.qrefit.check is {repr(wanted)[:80]}. Give true or false.")
    return wanted


def refuse_unsupported(rollout: Any, *, lora_as_adapter: bool) -> None:
    """What only verl's configuration shows. `launch_args` refuses the rest."""
    recipe_of(rollout)
    if wants_check(rollout) and lora_as_adapter:
        raise RecipeError("rollout.custom.qrefit.check cannot run with LoRA served as an adapter. Leave it out.")
    if rollout.checkpoint_engine.backend == "delta_sharded":
        raise RecipeError(DELTA)
    if lora_as_adapter and rollout.get("name") == "vllm":
        raise RecipeError(
            "On vLLM, qrefit cannot serve LoRA as an adapter. Set actor_rollout_ref.model.lora.merge=true."
        )
    if lora_as_adapter and (rollout.checkpoint_engine.backend != "naive" or rollout.disaggregation.enabled):
        raise RecipeError(
            "LoRA can be served as an adapter only by a server that shares the actor's GPUs, and that both prefills "
            "and decodes. Set actor_rollout_ref.model.lora.merge=true."
        )
