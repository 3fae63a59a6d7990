"""From a recipe to vLLM's arguments. Nothing here imports vLLM."""

import os
from collections.abc import Mapping
from typing import Any

from qrefit._dialects import get_dialect
from qrefit._errors import RecipeError
from qrefit._manifest import Manifest
from qrefit._manifest.locate import model_config
from qrefit._recipe import Recipe
from qrefit.engines._vllm import INTERNALS, NAME

DIALECT = get_dialect("compressed-tensors")

_OURS = "qrefit sets it"
_ONE_FRONT = "one coordinator must see every request and every rank"
_MOVES = "it moves weights while the engine runs"
# Arguments that must keep their defaults, and why.
_REFUSED = {
    "quantization": "the recipe decides",
    "quantization_config": "the recipe decides",
    "hf_overrides": "the manifest follows the checkpoint's configuration",
    "hf_config_path": "the manifest follows the checkpoint's configuration",
    "revision": "the manifest follows the checkpoint's main revision",
    "model_loader_extra_config": _OURS,
    "weight_transfer_config": _OURS,
    "worker_extension_cls": _OURS,
    "enable_lora": "it wraps the layers after they are loaded",
    "speculative_config": "the draft model would keep its old weights",
    "enable_sleep_mode": "the coordinator would not know that the weights are gone",
    "enable_eplb": _MOVES,
    "cpu_offload_gb": _MOVES,
    "offload_group_size": _MOVES,
    "kv_transfer_config": "other engines would keep caches of the old weights",
    "headless": _ONE_FRONT,
    "grpc": _ONE_FRONT,
}


def _refuse_unsupported(given: Mapping[str, Any]) -> None:
    reasons = {name: reason for name, reason in _REFUSED.items() if given.get(name)}
    reasons |= {name: _ONE_FRONT for name in ("data_parallel_size", "api_server_count") if (given.get(name) or 1) > 1}
    if given.get("load_format") not in (None, "auto", "safetensors"):
        reasons["load_format"] = "it reads the checkpoint itself, to quantize it"
    for name, reason in reasons.items():
        raise RecipeError(f"qrefit cannot refit vLLM with --{name.replace('_', '-')}: {reason}. Leave it out.")


def _dtype(config: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """The dtype that the manifest's tensors are sent in."""
    sections = (config, config.get("text_config") or {})
    stated = next((name for each in sections if (name := each.get("dtype") or each.get("torch_dtype"))), None)
    dtype = "float16" if stated == "float16" else "bfloat16"
    if {"half": "float16"}.get(chosen := given.get("dtype") or "auto", chosen) not in ("auto", dtype):
        raise RecipeError(f"This checkpoint's weights are sent as {dtype}, not as {chosen}. Leave out --dtype.")
    return dtype


def engine_args(model: str | os.PathLike[str], recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """What to lay over the user's own arguments, `given`. Raises RecipeError for what cannot be refitted."""
    _refuse_unsupported(given)
    path = os.path.expanduser(model)
    config = model_config(path)
    if any(each.get("quantization_config") for each in (config, config.get("text_config") or {})):
        raise RecipeError(f"{path} is already quantized. With vLLM, start from the BF16 checkpoint and a recipe.")
    manifest = Manifest.resolve(path, recipe)
    quantization = DIALECT.quantization_config(manifest)
    return {
        "model": path,
        "dtype": _dtype(config, given),
        "hf_overrides": {"quantization_config": quantization} if quantization else {},
        "load_format": NAME,
        "model_loader_extra_config": {"recipe": manifest.recipe._to_dict(), "digest": manifest.digest},
        "weight_transfer_config": {"backend": NAME},
        "worker_extension_cls": f"{INTERNALS}.WorkerCalls",
    }
