"""Refuses a `config.json` whose fields would crash or stall whatever reads them, naming the field."""

import re
from collections.abc import Mapping
from typing import Any

from qrefit._errors import RecipeError

MAX_DEPTH = 16
# The fields that qrefit itself reads, and what each must be if it is not null. transformers checks the others.
_KINDS: dict[str, tuple[type, str]] = {
    "text_config": (Mapping, "an object"),
    "quantization_config": (Mapping, "an object"),
    "compression_config": (Mapping, "an object"),
    "architectures": (list, "a list of class names"),
    "model_type": (str, "a name"),
    "dtype": (str, "a name such as 'bfloat16'"),
    "torch_dtype": (str, "a name such as 'bfloat16'"),
    "num_nextn_predict_layers": (int, "a whole number"),
}
# transformers makes an object for each of these.
_LIMITS = (
    (re.compile(r"(^|_)(layers|n_layer|depths?|blocks|codebooks)$"), 4096),
    (re.compile(r"(^|_)(experts|labels)$"), 65_536),
)


def check_config(config: Mapping[str, Any]) -> None:
    """Raises RecipeError for the first field that is of the wrong kind, or far too large."""
    _check_kinds(config, "")
    _check_kinds(config.get("text_config") or {}, "text_config.")
    _check_counts(config, "", 0)


def _check_kinds(section: Mapping[str, Any], prefix: str) -> None:
    for key, (kind, expected) in _KINDS.items():
        if (value := section.get(key)) is not None and not isinstance(value, kind):
            raise RecipeError(f"`{prefix}{key}` is {repr(value)[:60]}, not {expected}. Repair the model's config.json.")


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
