"""What a job's configuration asks of qrefit. Sections may be verl's dataclasses or Hydra's nodes."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from qrefit._errors import RecipeError
from qrefit._recipe import Recipe
from qrefit._recipe.files import verl_settings

DELTA = (
    "qrefit cannot take verl's delta_flush wire format (checkpoint_engine.backend=delta_sharded): it patches single "
    "values in place, and rebuilding a quantized layer needs the complete sequence of buckets. Choose another backend."
)
LORA = (
    "qrefit cannot serve LoRA as an adapter: SGLang wraps the layers that a refit rebuilds, and would add the adapter "
    "after quantization. Set actor_rollout_ref.model.lora.merge=true."
)
_OPTIONS = ("bucket_bytes", "drain_seconds", "in_flight", "lease_seconds", "on_failure", "rollback_on", "transport")
_VERL_BUCKET_MEGABYTES = 2048


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def recipe_of(rollout: Any, actor: Any = None) -> Recipe:
    """The rollout's recipe. Given the `actor` section, it also knows what the `qat` block covers."""
    blocks: dict[str, Any] = {}
    if actor is not None:
        blocks = {engine: {"qat": (actor.get(engine) or {}).get("qat")} for engine in ("megatron", "fsdp_config")}
        blocks["qat"] = actor.get("qat")
    sections = {"rollout": {"quantization": rollout.get("quantization")}, "actor": blocks}
    try:
        return Recipe._from_dict(verl_settings(_plain(sections)))
    except RecipeError as error:
        raise RecipeError(f"In verl's rollout.quantization or qat block: {error}") from None


def link_options(rollout: Any) -> dict[str, Any]:
    """Keywords for `connect`, which checks their values."""
    given = (rollout.get("custom") or {}).get("qrefit") or {}
    if not isinstance(given, Mapping):
        raise RecipeError(f"rollout.custom.qrefit is a {type(given).__name__}. Write it as `key: value` lines.")
    for key in given:
        if key not in _OPTIONS:
            close = difflib.get_close_matches(str(key), _OPTIONS, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else f"The options are {', '.join(_OPTIONS)}."
            raise RecipeError(f"`{str(key)[:80]}` is no option of rollout.custom.qrefit. {remedy}")
    megabytes = rollout.checkpoint_engine.update_weights_bucket_megabytes
    bucket_bytes = None if megabytes == _VERL_BUCKET_MEGABYTES else int(megabytes) << 20
    # A failed update ends a verl job, so a copy of the previous weights would never be used.
    return {"on_failure": "block", "bucket_bytes": bucket_bytes, **given}


def refuse_unsupported(rollout: Any, *, lora_as_adapter: bool) -> None:
    """What only verl's configuration shows. `launch_args` refuses the rest."""
    if lora_as_adapter:
        raise RecipeError(LORA)
    if rollout.checkpoint_engine.backend == "delta_sharded":
        raise RecipeError(DELTA)
    given = (rollout.get("engine_kwargs") or {}).get("sglang") or {}
    sizes = {f"engine_kwargs.sglang.{name}": given.get(name) for name in ("dp_size", "attn_dp_size", "pp_size")}
    for name, size in (sizes | {"data_parallel_size": rollout.get("data_parallel_size")}).items():
        if size not in (None, 1):
            raise RecipeError(
                "qrefit's adapter for verl cannot refit a rollout with data or pipeline parallelism. "
                f"Set rollout.{name}=1, and verl starts more replicas instead."
            )
    if rollout.disaggregation.enabled:
        raise RecipeError(
            "qrefit cannot refit separate prefill and decode servers: a request would span two engines that do not "
            "commit together. Set rollout.disaggregation.enabled=false."
        )
