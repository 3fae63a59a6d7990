"""The spelling of the compressed-tensors library, whose global scales divide."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from qrefit._dialects.dialect import Dialect, Layers, Spelling, Tensors
from qrefit._dialects.native import only_native
from qrefit._formats import FORMATS
from qrefit._formats.format import Scheme
from qrefit._manifest import Entry

EXPERTS_TARGET = r"re:.*\.experts(\..*)?$"
_FLOAT = {"type": "float", "symmetric": True, "dynamic": False}


def _scheme(format: str | None) -> Scheme:
    scheme = FORMATS[str(format)].scheme
    assert scheme is not None
    return scheme


def _tensors(entry: Entry, parts: Tensors) -> Tensors:
    scheme, data = _scheme(entry.format), parts["data"]
    tensors = {scheme.weight_name: data.view(torch.int32) if scheme.in_words else data, "weight_scale": parts["scale"]}
    if "global_scale" in parts:
        tensors["weight_global_scale"] = parts["global_scale"].reciprocal().unsqueeze(-1)
        if entry.activations:
            tensors["input_global_scale"] = parts["input_scale"].reciprocal().unsqueeze(-1)
    return tensors


def _notes(entry: Entry) -> Tensors:
    return {"weight_shape": torch.tensor(entry.shape, device="cpu")} if _scheme(entry.format).in_words else {}


def _group(format: str, target: str, activations: bool) -> dict[str, Any]:
    scheme = _scheme(format)
    return {
        "targets": [target],
        "format": scheme.storage,
        "weights": dict(scheme.weights),
        "input_activations": dict(scheme.activations) if activations and scheme.activations else None,
    }


def _config(layers: Layers) -> dict[str, Any]:
    # `Linear` covers experts too, so they need a group of their own only for another format. Names outrank classes.
    formats = [format for format in dict.fromkeys((layers.moe, layers.linear)) if format]
    targets = [EXPERTS_TARGET, "Linear"][-len(formats) :]
    groups = [_group(format, target, layers.activations) for format, target in zip(formats, targets, strict=True)]
    return _grouped_config(groups, layers)


def _grouped_config(groups: list[dict[str, Any]], layers: Layers) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if groups[1:] else groups[0]["format"],
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        # A plain name does not cover the modules in it, and engines ask about experts under names of their own.
        "ignore": [
            rf"re:{re.escape(name)}(\..*)?$" if name.endswith(".experts") else name for name in layers.unquantized
        ],
    }


def _block_tensors(entry: Entry, parts: Tensors) -> Tensors:
    return {"weight": parts["data"], "weight_scale": parts["scale"]}


def _block_config(layers: Layers) -> dict[str, Any]:
    rows, cols = FORMATS[layers.moe or layers.linear or "fp8"].block
    weights = _FLOAT | {"num_bits": 8, "strategy": "block", "block_structure": [rows, cols]}
    # As in the native spelling, activations are always rounded.
    inputs = _FLOAT | {"num_bits": 8, "strategy": "group", "group_size": cols, "dynamic": True}
    group = {"targets": ["Linear"], "format": "float-quantized", "weights": weights, "input_activations": inputs}
    return _grouped_config([group], layers)


COMPRESSED = Spelling(_tensors, _config, _notes, mixes=True)
# FP8 codes, with a float32 scale for each block.
BLOCKS = Spelling(_block_tensors, _block_config)


@dataclass(frozen=True)
class CompressedTensorsDialect(Dialect):
    """Any pair of the formats that have a scheme, and block FP8 in the native spelling."""

    name = "compressed-tensors"

    @property
    def spellings(self) -> Mapping[str, Spelling]:
        return only_native() | {name: COMPRESSED for name, format in FORMATS.items() if format.scheme}
