"""Shrinks a model's configuration, and keeps what decides which of an engine's code and kernels run.

Hidden size, heads, routing and the kinds of layers stay. Depth, vocabulary, experts and feed-forward widths shrink.
"""

from collections.abc import Mapping
from typing import Any

from qrefit._errors import RecipeError
from qrefit._manifest.architecture import meta_model

VOCABULARY, MAX_EXPERTS, MAX_LAYERS = 1024, 32, 8
MAX_PARAMETERS = 4 * 10**9
_INSTEAD = "Give --model a small config.json of that architecture, or run `qrefit check` on the real server."
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
# What describes the stored weights, or code beside them.
_DROPPED = ("quantization_config", "compression_config", "auto_map")


def shrunken(config: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """Widths keep their remainder by two blocks for each of `ranks`, so they split as well or as badly as before."""
    vocabulary = _text(config).get("vocab_size") or VOCABULARY
    narrow = _narrowed(config, 256 * ranks, vocabulary, {})
    text = _text(narrow)
    if isinstance(depth := text.get("num_hidden_layers"), int):
        kept = _depth(narrow, text, depth)
        text |= {key: value[:kept] for key, value in text.items() if _is_per_layer(key, value, depth)}
        text["num_hidden_layers"] = kept
    if isinstance(tower := narrow.get("vision_config"), dict):  # No image is ever sent.
        tower |= dict.fromkeys(tower.keys() & {"depth", "num_hidden_layers"}, 1)
        tower |= {key: [] for key in tower.keys() & {"deepstack_visual_indexes"}}
    try:
        size = sum(each.numel() for each in meta_model(narrow).parameters())
    except RecipeError as error:
        raise RecipeError(f"The self-test cannot shrink this model. {error} {_INSTEAD}") from error
    if size > MAX_PARAMETERS:
        raise RecipeError(
            f"The self-test cannot shrink this model below {size / 1e9:.0f} billion parameters. {_INSTEAD}"
        )
    return narrow


def _text(config: Any) -> Any:
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def _narrowed(config: Mapping[str, Any], unit: int, vocabulary: int, tokens: dict[int, int]) -> dict[str, Any]:
    """`tokens` gives the special tokens that have been moved, each to its own place at the vocabulary's end."""

    def token(old: Any) -> Any:
        if isinstance(old, list):
            return list(map(token, old))
        beyond = isinstance(old, int) and old >= VOCABULARY
        return tokens.setdefault(old, VOCABULARY - 1 - len(tokens)) if beyond else old

    narrow = {}
    for key, value in config.items():
        if key in _DROPPED:
            continue
        if key == "text_config" and isinstance(value, Mapping):
            value = _narrowed(value, unit, vocabulary, tokens)
        elif key.endswith(("_token_id", "_token_index")):
            value = token(value)
        elif type(value) is not int:
            pass
        elif key == "vocab_size" or (key.startswith("vocab_size") and value == vocabulary):
            value = min(value, VOCABULARY)
        elif key in _EXPERTS:
            value = min(value, MAX_EXPERTS)
        elif key in _DRAFT_LAYERS:
            value = 0
        elif "intermediate_size" in key:
            value = min(value, unit + value % unit)
        narrow[key] = value
    return narrow


def _is_per_layer(key: str, value: Any, depth: int) -> bool:
    is_sequence = isinstance(value, list) or (isinstance(value, str) and "pattern" in key)
    return is_sequence and len(value) == depth and key != "architectures" and "token" not in key


def _depth(config: Mapping[str, Any], text: Mapping[str, Any], depth: int) -> int:
    """The fewest first layers, and at least two, that hold every kind of layer among the first `MAX_LAYERS`."""
    model = meta_model(config)
    stacks = [each for each in model.get_decoder().children() if hasattr(each, "__len__") and len(each) == depth]
    settings = [value for key, value in text.items() if _is_per_layer(key, value, depth)]
    kinds = []
    for index in range(min(depth, MAX_LAYERS)):
        shapes = [[(name, each.shape) for name, each in stack[index].named_parameters()] for stack in stacks]
        windows = [getattr(each, "sliding_window", None) for stack in stacks for each in stack[index].modules()]
        kinds.append((shapes, windows, [values[index] for values in settings]))
    return max(min(depth, 2), *(kinds.index(kind) + 1 for kind in kinds))
