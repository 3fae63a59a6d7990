"""Refuses a `config.json` whose fields would crash or stall whatever reads them, naming the field."""

import re
from collections.abc import Mapping
from typing import Any

from qrefit._errors import RecipeError

MAX_DEPTH = 16
# The fields that qrefit itself reads, and what each must be if it is not null. transformers checks the others.
# A dict stands for an object, in which `*` is every key, and a list for a list of its one kind.
_WEIGHTS = {"num_bits": int, "strategy": str, "group_size": int, "block_structure": [int]}
_GROUP = {"targets": [str], "weights": _WEIGHTS, "input_activations": {}}
_QUANTIZATION = {"weight_block_size": [int], "config_groups": {"*": _GROUP}}
_SECTION = {
    "architectures": [str],
    "model_type": str,
    "dtype": str,
    "torch_dtype": str,
    "num_nextn_predict_layers": int,
    "quantization_config": _QUANTIZATION,
    "compression_config": _QUANTIZATION,
}
_CONFIG = _SECTION | {"text_config": _SECTION}
_NOUNS = {dict: "an object", list: "a list", str: "text", int: "a whole number"}
# transformers makes an object for each of these.
_LIMITS = (
    (re.compile(r"(^|_)(layers|n_layer|depths?|blocks|codebooks)$"), 4096),
    (re.compile(r"(^|_)(experts|labels)$"), 65_536),
)


def check_config(config: Mapping[str, Any]) -> None:
    """Raises RecipeError for the first field that is of the wrong kind, or far too large."""
    _check_kinds(config, _CONFIG, "")
    _check_counts(config, "", 0)


def _check_kinds(value: Any, expected: Any, path: str) -> None:
    kind: Any = expected if isinstance(expected, type) else type(expected)
    if not isinstance(value, kind):
        raise RecipeError(f"`{path[1:]}` is {repr(value)[:60]}, not {_NOUNS[kind]}. Repair the model's config.json.")
    if kind is list:
        for index, item in enumerate(value):
            _check_kinds(item, expected[0], f"{path}[{index}]")
    elif kind is dict:
        for key, item in value.items():
            if item is not None and (inner := expected.get(key, expected.get("*"))) is not None:
                _check_kinds(item, inner, f"{path}.{key}")


def _check_counts(section: Mapping[str, Any], prefix: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise RecipeError(f"`{prefix[:60]}` nests over {MAX_DEPTH} levels deep. Repair the model's config.json.")
    for key, value in section.items():
        if isinstance(value, Mapping):
            _check_counts(value, f"{prefix}{key}.", depth + 1)
        counts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int)]
        for names, limit in _LIMITS:
            if counts and max(counts) > limit and names.search(key):
                raise RecipeError(
                    f"`{prefix}{key}` is {max(counts):,}, and the limit is {limit:,}. Repair the model's config.json."
                )
