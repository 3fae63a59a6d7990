"""The settings under which vLLM cannot be refitted, or would compute another model. Nothing here imports vLLM.

Arguments are refused at once. But vLLM also derives its configuration from shorthands, environment variables and the
checkpoint, so each worker looks again at what was resolved.
"""

from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

from qrefit._errors import RecipeError


class _Feature(NamedTuple):
    reason: str
    arguments: tuple[str, ...]
    resolved: str = ""  # Its place in `VllmConfig`, where it is off if it is false.


_OURS = "qrefit sets it"
_ONE_FRONT = "one coordinator must see every request and every rank"
_MOVES = "it moves weights while the engine runs"
_COPIES = "its kernels read copies of the weights, which would go stale"
_RECIPE = "the recipe decides"
_CONFIG = "the manifest follows the checkpoint's config.json"
_CACHES = "a cache outside the engine would outlast the weights that filled it"
_FEATURES = (
    _Feature(_RECIPE, ("quantization", "quantization_config")),
    _Feature(_CONFIG, ("hf_overrides", "hf_config_path", "model_weights")),
    _Feature(_OURS, ("model_loader_extra_config", "weight_transfer_config")),
    _Feature(_ONE_FRONT, ("headless", "grpc", "grpc_port")),
    _Feature("it wraps the layers after they are loaded", ("enable_lora",), "lora_config"),
    _Feature(
        "the draft model would keep its old weights",
        ("speculative_config", "spec_method", "spec_model", "spec_tokens"),
        "speculative_config",
    ),
    _Feature(_ONE_FRONT, ("data_parallel_external_lb",), "parallel_config.data_parallel_external_lb"),
    _Feature(_ONE_FRONT, ("data_parallel_hybrid_lb",), "parallel_config.data_parallel_hybrid_lb"),
    _Feature(_ONE_FRONT, ("data_parallel_multi_port_external_lb",)),
    _Feature(
        "the coordinator would not know that the engine is suspended",
        ("checkpoint_prepare_on_startup",),
        "model_config.checkpoint_prepare_on_startup",
    ),
    _Feature(_MOVES, ("enable_eplb",), "parallel_config.enable_eplb"),
    _Feature(_MOVES, ("enable_elastic_ep",), "parallel_config.enable_elastic_ep"),
    _Feature(_MOVES, ("cpu_offload_gb",), "offload_config.uva.cpu_offload_gb"),
    _Feature(_MOVES, ("offload_group_size",), "offload_config.prefetch.offload_group_size"),
    _Feature(_COPIES, ("monokernel",), "kernel_config.monokernel"),
    _Feature(_CACHES, ("kv_transfer_config", "kv_offloading_size"), "kv_transfer_config"),
    _Feature(_CACHES, ("ec_transfer_config",), "ec_transfer_config"),
)
# Variables that must keep their defaults: the default, where it is not false, and why.
_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": (None, "it adds routes that reach the workers past the coordinator"),
    "VLLM_USE_RUST_FRONTEND": (None, _ONE_FRONT),
    "VLLM_DP_SIZE": (1, _ONE_FRONT),
    "VLLM_MODEL_REDIRECT_PATH": (None, _CONFIG),
    "VLLM_USE_MODELSCOPE": (None, _CONFIG),
    "VLLM_FP8_MOE_REQUANT": ("none", _RECIPE),
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": (None, _RECIPE),
    "VLLM_HUMMING_INPUT_QUANT_CONFIG": (None, _RECIPE),
    "VLLM_MARLIN_INPUT_DTYPE": (None, _RECIPE),
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": (None, "it puts made-up choices in the place of the router's"),
}


def _refuse(arguments: tuple[str, ...], reason: str) -> NoReturn:
    flags = " or ".join(f"--{name.replace('_', '-')}" for name in arguments)
    raise RecipeError(f"qrefit cannot refit vLLM with {flags}: {reason}. Leave it out.")


def refuse_arguments(given: Mapping[str, Any]) -> None:
    """`given` are the user's own arguments."""
    for feature in _FEATURES:
        for name in feature.arguments:
            if given.get(name):
                _refuse((name,), feature.reason)
    if (given.get("api_server_count") or 1) > 1:
        _refuse(("api_server_count",), _ONE_FRONT)
    if given.get("data_parallel_rank") is not None:
        _refuse(("data_parallel_rank",), _ONE_FRONT)
    if given.get("load_format") not in (None, "auto", "safetensors", "dummy"):
        _refuse(("load_format",), "it reads the checkpoint itself, to quantize it")
    if given.get("config_format") not in (None, "auto", "hf"):
        _refuse(("config_format",), _CONFIG)


def refuse_environment(envs: Any) -> None:
    """`envs` is `vllm.envs`."""
    for name, (default, reason) in _VARIABLES.items():
        value = getattr(envs, name, None)
        if value and str(value).lower() != str(default).lower():
            raise RecipeError(f"qrefit cannot refit vLLM with {name}={value}: {reason}. Unset it.")


def refuse_configuration(config: Any) -> None:
    """`config` is a `VllmConfig`. A release that does not know a setting does not have its feature."""
    for feature in _FEATURES:
        with suppress(AttributeError):
            if feature.resolved and attrgetter(feature.resolved)(config):
                _refuse(feature.arguments, f"{feature.reason} (vLLM resolved its settings to {feature.resolved})")


def refuse_topology(parallel: Any, front_ends: int) -> None:
    """`parallel` is the front end's `ParallelConfig`. A dense model's workers are not told of their replicas."""
    if front_ends > 1:
        _refuse(("api_server_count",), _ONE_FRONT)
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise RecipeError(
            f"qrefit cannot refit vLLM with several ranks under external_launcher: {_ONE_FRONT}. "
            "Give each process an engine of one rank, or use distributed_executor_backend='mp'."
        )
    elsewhere = (
        parallel.data_parallel_size_local < parallel.data_parallel_size or parallel.data_parallel_backend != "mp"
    )
    if parallel.data_parallel_size > 1 and elsewhere:
        raise RecipeError(
            "qrefit cannot refit vLLM with --data-parallel-size across hosts or on Ray: it could not tell a stopped "
            "replica from a slow one. Start a server on each host, and give `connect` their URLs."
        )
