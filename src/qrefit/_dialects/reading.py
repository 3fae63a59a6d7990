"""From a `quantization_config` back to the recipe that it means."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from qrefit._formats import FORMATS, Format
from qrefit._manifest import Entry, naming
from qrefit._recipe import Patterns, Recipe

_PROBES = {
    "linear": ("model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"),
    "moe": ("model.layers.0.mlp.experts.0.gate_proj", "model.layers.0.block_sparse_moe.experts.0.w1"),
}
# What a native configuration may say, besides nothing. Other values give some layers another format.
_NATIVE_FIELDS = {
    "activation_scheme": ("dynamic",),
    "fmt": ("e4m3", "float8_e4m3fn"),
    "moe_quant_algo": ("fp8",),
    "quant_algo": ("fp8", "mxfp8"),
    "expert_dtype": ("fp8",),
    "store_dtype": ("fp8",),
    "routed_experts_quant_method": ("fp8", "mxfp4"),
}


class _Foreign(Exception):
    """The field that makes a configuration none of qrefit's formats."""

    def __init__(self, field: str, value: Any) -> None:
        super().__init__(f"`{field}` is {repr(value)[:80]}")


def read_config(config: Any, entries: Sequence[Entry] = ()) -> Recipe | None:
    """The recipe that a `quantization_config` means, or None if it holds anything but qrefit's formats.

    Those of a model's `entries` that its `targets` leave out are added to `ignore`.
    """
    try:
        recipe = _read(config)
    except _Foreign:
        return None
    return replace(recipe, ignore=(*recipe.ignore, *_untargeted(_settings(config), entries)))


def why_foreign(config: Any) -> str | None:
    """The field for whose sake `read_config` gives None, with its value."""
    try:
        _read(config)
    except _Foreign as cause:
        return str(cause)
    return None


def cache_settings(config: Any) -> dict[str, Any]:
    """What a configuration says of the KV cache's format."""
    settings = _settings(config) if isinstance(config, Mapping) else {}
    return {key: settings[key] for key in ("kv_cache_scheme", "kv_cache_quant_algo") if settings.get(key)}


def _settings(config: Any) -> Mapping[str, Any]:
    """ModelOpt's own file has them one level down."""
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise _Foreign("quantization_config", settings)
    return {**settings, **settings["quantization"]} if isinstance(settings.get("quantization"), Mapping) else settings


def _read(given: Any) -> Recipe:
    config = _settings(given)
    method = str(config.get("quant_method") or "").lower().replace("_", "-")
    if method in ("fp8", "mxfp8"):
        return _native(method, config)
    if method == "mxfp4" and config.get("model_type") == "gpt_oss":
        return Recipe(moe="mxfp4")
    if method == "compressed-tensors":
        return _compressed(config)
    if not method or method.startswith("modelopt"):
        return _modelopt(config)
    raise _Foreign("quant_method", config["quant_method"])


def _ignored(config: Mapping[str, Any]) -> Any:
    keys = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
    return next((config[key] for key in keys if config.get(key)), ())


def _block(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else value


def _native(method: str, config: Mapping[str, Any]) -> Recipe:
    for field, values in _NATIVE_FIELDS.items():
        if config.get(field) is not None and str(config[field]).lower() not in (*values, method):
            raise _Foreign(field, config[field])
    format = "mxfp8" if method == "mxfp8" else _with_native_block(_block(config.get("weight_block_size")))
    if format is None:
        raise _Foreign("weight_block_size", config.get("weight_block_size"))
    rule = "round_up" if format == "fp8" and config.get("scale_fmt") == "ue8m0" else None
    mixed = str(config.get("routed_experts_quant_method")).lower() == "mxfp4"
    if mixed and format != "fp8":
        raise _Foreign("routed_experts_quant_method", config["routed_experts_quant_method"])
    return Recipe(format, "mxfp4" if mixed else format, _ignored(config), scale_rule=rule)


def _modelopt(config: Mapping[str, Any]) -> Recipe:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm not in ("NVFP4", "W4A16_NVFP4", "MXFP8"):
        raise _Foreign("quant_algo", config.get("quant_algo"))
    format = FORMATS[algorithm.removeprefix("W4A16_").lower()]
    expected = {"group_size": format.block[1], "num_bits": 8 // format.element.per_byte, "type": "float"}
    sections = [config, *(group.get(key) for group in _groups(config) for key in ("weights", "input_activations"))]
    for section in sections:
        for field, value in expected.items():
            if isinstance(section, Mapping) and section.get(field) not in (None, value):
                raise _Foreign(field, section[field])
    for field in ("pre_quant_scale", "has_zero_point"):
        if config.get(field):
            raise _Foreign(field, config[field])
    rounds = {bool(group.get("input_activations")) for group in _groups(config)}
    if len(rounds) > 1:
        raise _Foreign("input_activations", "set in some groups, and not in others")
    activations = algorithm != "W4A16_NVFP4" and all(rounds)
    return Recipe(format.name, format.name, _ignored(config), activations=activations)


def _groups(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = config.get("config_groups") or {}
    if not isinstance(groups, Mapping) or not all(isinstance(group, Mapping) for group in groups.values()):
        raise _Foreign("config_groups", groups)
    return list(groups.values())


def _with_native_block(block: Any) -> str | None:
    native = (format for format in FORMATS.values() if "native" in format.spellings)
    return next((format.name for format in native if format.block == block), None)


def _group_format(group: Mapping[str, Any], storage: Any) -> str:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not isinstance(weights, Mapping):
        raise _Foreign("weights", weights)
    if not weights.get("symmetric", True):
        raise _Foreign("symmetric", weights["symmetric"])
    if weights.get("actorder") in ("group", "dynamic", True):  # A matrix's columns are stored shuffled.
        raise _Foreign("actorder", weights["actorder"])
    block = weights.get("group_size") or _block(weights.get("block_structure"))
    stated = weights.get("type"), weights.get("num_bits", 8), weights.get("strategy") or "group", block
    if stated[:3] == ("float", 8, "block"):
        # Such a group's scales are floats. Those of MXFP8's shape are checked to be powers of two as they are read.
        format = FORMATS.get(_with_native_block(block) or "")
    else:
        format = next((each for each in FORMATS.values() if _described(each) == stated), None)
    if format is None:
        raise _Foreign("weights", stated)
    if inputs and (format.weight_only or not isinstance(inputs, Mapping) or inputs.get("type") != "float"):
        raise _Foreign("input_activations", inputs)
    # Groups of 32 with floating-point scales are not MX.
    if format.scale_dtype == torch.uint8 and "uint8" not in str(weights.get("scale_dtype") or "uint8"):
        raise _Foreign("scale_dtype", weights["scale_dtype"])
    # Integers may also be stored one to a byte, or in a kernel's layout.
    if format.scheme and format.scheme.in_words and storage not in (None, format.scheme.storage):
        raise _Foreign("format", storage)
    return format.name


def _described(format: Format) -> tuple[Any, ...] | None:
    if format.scheme is None:
        return None
    return tuple(format.scheme.weights[key] for key in ("type", "num_bits", "strategy", "group_size"))


def _compressed(config: Mapping[str, Any]) -> Recipe:
    if config.get("transform_config"):
        raise _Foreign("transform_config", config["transform_config"])
    if not (groups := _groups(config)):
        raise _Foreign("config_groups", config.get("config_groups"))
    by_name: dict[str, str] = {}
    by_class = None
    for group in groups:
        format = _group_format(group, group.get("format") or config.get("format"))
        for target in group.get("targets") or ():
            if target == "Linear":
                by_class = format
                continue
            patterns = _patterns([target])
            settings = [setting for setting, names in _PROBES.items() if any(map(patterns.find, names))]
            for setting in settings or ["moe" if _names_experts(target) else "linear"]:
                if by_name.setdefault(setting, format) != format:
                    raise _Foreign("targets", group["targets"])
    activations = any(group.get("input_activations") for group in groups)
    linear, moe = (by_name.get(setting, by_class) for setting in _PROBES)
    if not (linear or moe):
        raise _Foreign("targets", None)
    if linear and moe and linear != moe and FORMATS[linear].family == FORMATS[moe].family:
        raise _Foreign("group_size", [FORMATS[name].block[1] for name in (linear, moe)])
    return Recipe(linear, moe, _ignored(config), activations=activations)


def _patterns(targets: Sequence[str]) -> Patterns:
    return Patterns(Recipe(ignore=targets).ignore)


def _names_experts(target: str) -> bool:
    return "moe" in target.lower() or "experts" in target.lower().replace("shared_experts", "")


def _untargeted(config: Mapping[str, Any], entries: Sequence[Entry]) -> Iterator[str]:
    groups = config.get("config_groups")
    groups = groups.values() if isinstance(groups, Mapping) else ()
    targets = [str(target) for group in groups if isinstance(group, Mapping) for target in group.get("targets") or ()]
    if not targets or "Linear" in targets:
        return
    classes = {"expert" if _names_experts(target) else "linear" for target in targets if target[:1].isupper()}
    patterns = _patterns(targets)
    for entry in entries:
        names = filter(None, (entry.member_name(0), entry.group, naming.experts_of(entry)))
        if entry.role not in ("other", *classes) and not any(map(patterns.find, names)):
            yield naming.experts_of(entry) or naming.module_of(entry.name)
