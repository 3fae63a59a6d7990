"""The `weight_scale_inv` spelling of DeepSeek's and Qwen's FP8 checkpoints. The scale multiplies, despite its name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qrefit._dialects.dialect import Dialect, Layers, Spelling, Tensors
from qrefit._formats import FORMATS
from qrefit._manifest import Entry


def _tensors(entry: Entry, parts: Tensors) -> Tensors:
    return {"weight": parts["data"], "weight_scale_inv": parts["scale"]}


def _config(layers: Layers) -> dict[str, Any]:
    format = FORMATS[layers.moe or layers.linear or "fp8"]
    return {
        "quant_method": format.name,
        "activation_scheme": "dynamic",
        "weight_block_size": list(format.block),
        # Engines read the first key, and transformers the second.
        "ignored_layers": list(layers.unquantized),
        "modules_to_not_convert": list(layers.unquantized),
    }


NATIVE = Spelling(_tensors, _config)


def only_native() -> dict[str, Spelling]:
    """The formats that have no other spelling. Every dialect writes them natively."""
    return {name: NATIVE for name, format in FORMATS.items() if format.spellings == ("native",) and not format.scheme}


@dataclass(frozen=True)
class NativeDialect(Dialect):
    """Block FP8 and MXFP8."""

    name = "native"

    @property
    def spellings(self) -> Mapping[str, Spelling]:
        return {name: NATIVE for name, format in FORMATS.items() if "native" in format.spellings}
