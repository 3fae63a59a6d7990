"""From a `quantization_config` back to the recipe that it means."""

from collections.abc import Mapping
from typing import Any

import torch

from qrefit._formats import FORMATS, Format
from qrefit._recipe import Patterns, Recipe

_SHUFFLED = ("group", "dynamic", True)
_PROBES = {
    "linear": ("model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"),
    "moe": ("model.layers.0.mlp.experts.0.gate_proj", "model.layers.0.block_sparse_moe.experts.0.w1"),
}


def read_config(config: Any) -> Recipe | None:
    """The recipe that a `quantization_config` means, or None if it holds anything but qrefit's formats."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        return None
    method = str(config.get("quant_method") or "").lower().replace("_", "-")
    if method in ("fp8", "mxfp8"):
        return _native(method, config)
    if method == "compressed-tensors":
        return _compressed(config)
    if not method or method.startswith("modelopt"):
        return _modelopt(config["quantization"] if isinstance(config.get("quantization"), Mapping) else config)
    return None


def _ignored(config: Mapping[str, Any]) -> Any:
    keys = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
    return next((config[key] for key in keys if config.get(key)), ())


def _block(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else value


def _native(method: str, config: Mapping[str, Any]) -> Recipe | None:
    format = "mxfp8" if method == "mxfp8" else _with_native_block(_block(config.get("weight_block_size")))
    if format is None or config.get("activation_scheme", "dynamic") != "dynamic":
        return None
    rule = "round_up" if format == "fp8" and config.get("scale_fmt") == "ue8m0" else None
    return Recipe(format, format, _ignored(config), scale_rule=rule)


def _modelopt(config: Mapping[str, Any]) -> Recipe | None:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm not in ("NVFP4", "W4A16_NVFP4") or config.get("group_size") not in (None, 16):
        return None
    return Recipe("nvfp4", "nvfp4", _ignored(config), activations=algorithm == "NVFP4")


def _with_native_block(block: Any) -> str | None:
    native = (format for format in FORMATS.values() if "native" in format.spellings)
    return next((format.name for format in native if format.block == block), None)


def _group_format(group: Any) -> str | None:
    weights = group.get("weights") if isinstance(group, Mapping) else None
    # With the order `group`, a matrix's columns are stored shuffled.
    if not isinstance(weights, Mapping) or not weights.get("symmetric", True) or weights.get("actorder") in _SHUFFLED:
        return None
    if (inputs := group.get("input_activations")) and inputs.get("type") != "float":
        return None
    block = weights.get("group_size") or _block(weights.get("block_structure"))
    stated = weights.get("type"), weights.get("num_bits", 8), weights.get("strategy") or "group", block
    if stated[:3] == ("float", 8, "block"):
        # Such a group's scales are floats. Those of MXFP8's shape are checked to be powers of two as they are read.
        format = FORMATS.get(_with_native_block(block) or "")
    else:
        format = next((each for each in FORMATS.values() if _described(each) == stated), None)
    if format is None or (inputs and format.weight_only):
        return None
    # Groups of 32 with floating-point scales are not MX.
    is_mx = format.scale_dtype == torch.uint8
    return None if is_mx and "uint8" not in str(weights.get("scale_dtype") or "uint8") else format.name


def _described(format: Format) -> tuple[Any, ...] | None:
    if format.scheme is None:
        return None
    return tuple(format.scheme.weights[key] for key in ("type", "num_bits", "strategy", "group_size"))


def _compressed(config: Mapping[str, Any]) -> Recipe | None:
    groups = config.get("config_groups")
    if not isinstance(groups, Mapping) or not groups or config.get("transform_config"):
        return None
    by_name: dict[str, str] = {}
    by_class = None
    for group in groups.values():
        format = _group_format(group)
        if format is None or not _is_packed(format, group.get("format") or config.get("format")):
            return None
        for target in group.get("targets") or ():
            if target == "Linear":
                by_class = format
                continue
            patterns = Patterns(Recipe(ignore=[target]).ignore)
            settings = [setting for setting, names in _PROBES.items() if any(map(patterns.find, names))]
            for setting in settings or ["moe" if _names_experts(target) else "linear"]:
                if by_name.setdefault(setting, format) != format:
                    return None
    activations = any(group.get("input_activations") for group in groups.values())
    linear, moe = (by_name.get(setting, by_class) for setting in _PROBES)
    if not (linear or moe) or (linear and moe and linear != moe and FORMATS[linear].family == FORMATS[moe].family):
        return None
    return Recipe(linear, moe, _ignored(config), activations=activations)


def _is_packed(format: str, storage: Any) -> bool:
    """Integers may also be stored one to a byte, or in a kernel's layout."""
    scheme = FORMATS[format].scheme
    return scheme is None or not scheme.in_words or storage in (None, scheme.storage)


def _names_experts(target: str) -> bool:
    return "moe" in target.lower() or "experts" in target.replace("shared_experts", "")
