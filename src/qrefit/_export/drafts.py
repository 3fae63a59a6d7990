"""What a checkpoint holds and its model ignores, such as the draft layers of multi-token prediction."""

import copy
import re
import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from qrefit._manifest import Manifest
from qrefit._manifest.inventory import is_computed
from qrefit._weights import Checkpoint
from qrefit._weights.scales import is_state

# As in `num_nextn_predict_layers`, `mtp_num_hidden_layers` and `num_mtp_modules`.
_DRAFT_COUNT = re.compile(r"(?=.*num)(?=.*(?:nextn|mtp)).*(?:layers|modules)")


def left_behind(manifest: Manifest, origin: Checkpoint) -> list[str]:
    """The tensors that transformers passed over when it loaded a model from `origin`.

    There are none if the model is no longer that one, as after a change of its depth or vocabulary.
    """
    extras = [name for name in origin if manifest.is_extra(name)]
    if _depth(origin.config) != _depth(manifest.config or {}):
        return []
    for name in origin.shapes.keys() - extras:
        source, (shape, dtype) = manifest.sources.get(name), origin.shapes[name]
        # Some checkpoints hold their experts transposed.
        fits = source is not None and sorted(source.shape) == sorted(shape)
        if not is_state(name) and (not fits or (dtype.is_floating_point and dtype.itemsize == 1)):
            return []
    return [name for name in extras if not is_computed(name)]


def without_absent_drafts(manifest: Manifest, extras: Collection[str]) -> Manifest:
    """The manifest with a configuration that promises no draft layers, if there are none among `extras`."""
    if not all(map(is_computed, extras)) or any(re.search(r"(^|\.)mtp[._]", e.name) for e in manifest.entries):
        return manifest
    config = copy.deepcopy(manifest.config or {})
    for section in (config, config.get("text_config") or {}):
        for key, value in section.items():
            if _DRAFT_COUNT.fullmatch(key) and isinstance(value, int) and value > 0:
                warnings.warn(
                    f"The model's configuration has {key}={value}, but those draft layers are not in the model or in a "
                    "checkpoint that it came from, so the saved one says 0. To keep them, load the model from a "
                    "folder that has them, and leave that in place.",
                    stacklevel=4,
                )
                section[key] = 0
    return replace(manifest, config=config)


def _depth(config: dict[str, Any]) -> object:
    return (config.get("text_config") or config).get("num_hidden_layers")
