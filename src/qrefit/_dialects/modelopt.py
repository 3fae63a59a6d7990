"""NVIDIA ModelOpt's spelling of NVFP4, whose global scales multiply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qrefit._dialects.dialect import Dialect, Layers, Spelling, Tensors
from qrefit._dialects.native import only_native
from qrefit._formats import FORMATS
from qrefit._manifest import Entry


def _tensors(entry: Entry, parts: Tensors) -> Tensors:
    tensors = {"weight": parts["data"], "weight_scale": parts["scale"], "weight_scale_2": parts["global_scale"]}
    return tensors | {"input_scale": parts["input_scale"]} if entry.activations else tensors


def _config(layers: Layers) -> dict[str, Any]:
    # Some readers ask about the experts' module, and others about each projection in it.
    inside = [f"{name}.*" for name in layers.unquantized if name.endswith(".experts")]
    return {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4" if layers.activations else "W4A16_NVFP4",
        "group_size": 16,
        "ignore": layers.unquantized + inside,
    }


MODELOPT = Spelling(_tensors, _config)


@dataclass(frozen=True)
class ModelOptDialect(Dialect):
    """NVFP4, and block FP8 in the native spelling."""

    name = "modelopt"

    @property
    def spellings(self) -> Mapping[str, Spelling]:
        return only_native() | {name: MODELOPT for name, format in FORMATS.items() if "modelopt" in format.spellings}
