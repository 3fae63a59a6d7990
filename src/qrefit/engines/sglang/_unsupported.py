"""Features of SGLang under which a refit would not be whole. They are refused before anything is loaded.

`launch_args` checks what the user wrote. The plugin checks what SGLang made of it, in the engine's own environment.
"""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from qrefit._errors import RecipeError
from qrefit.engines.sglang._drafts import ALGORITHM, WITH_WEIGHTS
from qrefit.engines.sglang._target import is_since


class Feature(NamedTuple):
    """Something that SGLang can do, and under which a refit would not be whole."""

    name: str
    reason: str
    harmless: Mapping[str, tuple[Any, ...]]  # Each of its arguments, with the values that leave it off. So does None.


OFF = (False,)
ONE = (1,)
_MISROUTED = "tokens go to other experts than the router chose"
FEATURES = (
    Feature(
        "weights fetched from other ranks (DWDP)",
        "they are not in the storage that a refit writes to",
        {"dwdp_size": ONE, "dense_dwdp_size": ONE, "shared_experts_dwdp_size": ONE},
    ),
    Feature(
        "several tokenizer workers", "each would pause and count versions by itself", {"tokenizer_worker_num": ONE}
    ),
    Feature(
        "this kind of speculative decoding",
        "its worker keeps copies of weights that a refit would leave stale (EAGLE, EAGLE3, NEXTN, STANDALONE and NGRAM "
        "work)",
        {ALGORITHM: ("", *(each for name in (*WITH_WEIGHTS, "NGRAM", "NONE") for each in (name, name.lower())))},
    ),
    Feature(
        "elastic expert parallelism",
        "ranks would join and leave during a sync (EPLB over a fixed set of ranks works)",
        {"elastic_ep_backend": ("none",)},
    ),
    Feature(
        "CPU weight offload",
        "the weights are not in the storage that a refit writes to",
        {
            "cpu_offload_gb": (0,),
            "offload_group_size": (-1, 0),
            "kt_weight_path": (),
            "enable_paged_experts": OFF,
            "enable_hi_engram": OFF,
        },
    ),
    Feature(
        "a KV cache outside the engine",
        "a commit cannot flush it, so it would serve what the old weights computed",
        {
            "hicache_storage_backend": (),
            "enable_lmcache": OFF,
            "enable_flexkv": OFF,
            "radix_cache_backend": (),
            "enable_unified_cache_external_linker": OFF,
        },
    ),
    Feature(
        "prefill and decode that change roles, or a KV cache that decode offloads",
        "a sync could not order their requests, or flush that cache (fixed roles work)",
        {"enable_pd_role_switch": OFF, "disaggregation_decode_enable_offload_kvcache": OFF},
    ),
    Feature(
        "its encoder in another server",
        "the two would not commit together",
        {"language_only": OFF, "encoder_only": OFF},
    ),
    Feature(
        "a cache of image embeddings outside the engine",
        "a commit cannot flush it, so it would serve what the old weights computed",
        {"enable_mm_global_cache": OFF},
    ),
    Feature("simulated routing", _MISROUTED, {"ep_dispatch_algorithm": ("static", "dynamic", "lp")}),
    Feature("a gRPC server", "its requests go around the gate that holds them back during a sync", {"grpc_mode": OFF}),
    Feature(
        "a megakernel",
        "it keeps copies of the weights that SGLang cannot rebuild",
        {"enable_nvidia_megakernel": OFF, "enable_amd_monokernel": OFF},
    ),
    Feature("the IPC weight cache", "its weights belong to another process", {"weight_cache_mode": ("off",)}),
    Feature(
        "weights loaded while graphs are captured",
        "the layers are not in their blank state when the weights arrive",
        {"startup_weight_load_mode": ("serial",)},
    ),
    Feature(
        "quantization by SGLang itself",
        "the engine would compute with other numbers than the trainer (use a recipe)",
        {"torchao_config": ("",), "modelopt_quant": (), "quantize_and_serve": OFF},
    ),
    Feature(
        "this way of loading",
        "a refit repeats the load of a plain checkpoint",
        {"load_format": ("auto", "safetensors", "fastsafetensors", "pt", "dummy")},
    ),
)
_OLD_PIPELINE = Feature(
    "pipeline parallelism on SGLang 0.5", "it cannot pause its stages together (SGLang 1.0.1 can)", {"pp_size": ONE}
)
_OLD_PLACEMENT = Feature(
    "moved experts and no moe_a2a_backend before SGLang 0.5.23",
    "its models would send tokens to where the experts were at first (DeepEP works)",
    {"enable_eplb": OFF, "init_expert_location": ("trivial",), "ep_num_redundant_experts": (0,)},
)
_APART = "enable_dp_attention_local_control_broadcast"
# Arguments that work each by itself, and why they do not together.
CLASHES = (
    ("enable_eplb", _APART, "its ranks would not hold a rebalance off at the same step"),
    ("enable_eplb", "pp_size", "its ranks would not hold a rebalance off at the same step"),
    (_APART, "pp_size", "its stages cannot pause while their attention groups run on"),
    (_APART, "attn_cp_size", "not all of its ranks would reply"),
)
# Environment variables, each with what it does when it is on.
SWITCHES = {
    "SGLANG_RUST_SERVER": "requests go around the gate that holds them back during a sync, and while the engine has "
    "no whole version of the weights",
    "SGLANG_SIMULATE_UNIFORM_EXPERTS": _MISROUTED,
    "SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS": _MISROUTED,
}


def _is_on(value: Any) -> bool:
    """For a switch, or a number of ranks."""
    return value is True or value not in (None, False, 1)


def refuse_unsupported(server_args: Mapping[str, Any], version: str | None, *, pauses_stages: bool) -> None:
    features = [*FEATURES] if pauses_stages else [*FEATURES, _OLD_PIPELINE]
    if not is_since(version, "0.5.23") and server_args.get("moe_a2a_backend") in (None, "none"):
        features.append(_OLD_PLACEMENT)
    for feature in features:
        for argument, harmless in feature.harmless.items():
            value = server_args.get(argument)
            if value is not None and value not in harmless:
                raise RecipeError(
                    f"qrefit cannot refit an engine with {feature.name}: {feature.reason}. "
                    f"Leave out {argument}={value!r}."
                )
    for first, second, reason in CLASHES:
        if _is_on(server_args.get(first)) and _is_on(server_args.get(second)):
            raise RecipeError(f"qrefit cannot refit an engine with both {first} and {second}: {reason}. Leave out one.")
    for variable, effect in SWITCHES.items():
        if (setting := os.environ.get(variable, "")).lower() not in ("", "0", "false", "no", "n", "off"):
            raise RecipeError(f"With {variable}={setting}, {effect}. Unset it.")
    plugins = os.environ.get("SGLANG_PLUGINS", "").strip()
    if plugins and "qrefit" not in (name.strip() for name in plugins.split(",")):
        raise RecipeError(f"SGLANG_PLUGINS={plugins} keeps qrefit's plugin out of the engine. Add qrefit to it.")
