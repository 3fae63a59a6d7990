"""For each format, the spelling that stock SGLang loads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from qrefit._dialects.compressed import BLOCKS, COMPRESSED
from qrefit._dialects.dialect import Dialect, Layers, Spelling, Tensors
from qrefit._dialects.modelopt import MODELOPT
from qrefit._dialects.native import NATIVE
from qrefit._formats import FORMATS
from qrefit._formats.elements import power_of_two
from qrefit._manifest import Entry, Manifest

# The language models that SGLang loads as Llama. That loader drops every scale of a natively spelled checkpoint.
_LOADED_AS_LLAMA = ("llama", "mistral", "ministral3", "phi3", "internlm3", "iquestcoder", "TeleFLM")


def _mxfp4_tensors(entry: Entry, parts: Tensors) -> Tensors:
    # SGLang drops experts named `weight_packed` without a word, and wants that name for dense layers.
    return {"weight" if entry.role == "expert" else "weight_packed": parts["data"], "weight_scale": parts["scale"]}


def _mxfp4_config(layers: Layers) -> dict[str, Any]:
    # The back end decides whether activations are quantized.
    return COMPRESSED.config(layers._replace(activations=False))


def _with_float_scales(spelling: Spelling, config: Callable[[Layers], dict[str, Any]]) -> Spelling:
    def tensors(entry: Entry, parts: Tensors) -> Tensors:
        return spelling.tensors(entry, parts | {"scale": power_of_two(parts["scale"])})

    return Spelling(tensors, config)


def _native_fp8_config(layers: Layers) -> dict[str, Any]:
    return NATIVE.config(layers) | {"quant_method": "fp8"}


_MXFP4 = Spelling(_mxfp4_tensors, _mxfp4_config)
_MXFP8_AS_FP8 = _with_float_scales(NATIVE, _native_fp8_config)
# SGLang has no NVIDIA kernel for compressed-tensors' own MXFP8.
_MXFP8_AS_BLOCKS = _with_float_scales(BLOCKS, BLOCKS.config)


@dataclass(frozen=True)
class SGLangDialect(Dialect):
    """What stock SGLang loads, and what qrefit's plugin gives to its loader."""

    name = "sglang"
    mxfp8_as_fp8: bool = False  # MXFP8 is block FP8 with 1 x 32 blocks and float32 scales, which Hopper can run.
    compressed: bool = False  # FP8, and MXFP8 in that form, are spelled as compressed-tensors spells block FP8.

    def for_model(self, manifest: Manifest) -> Dialect:
        config = manifest.config or {}
        return replace(self, compressed=(config.get("text_config") or config).get("model_type") in _LOADED_AS_LLAMA)

    @property
    def spellings(self) -> Mapping[str, Spelling]:
        eight_bits = {"fp8": NATIVE, "mxfp8": _MXFP8_AS_FP8 if self.mxfp8_as_fp8 else NATIVE}
        if self.compressed:
            eight_bits = {"fp8": BLOCKS, "mxfp8": _MXFP8_AS_BLOCKS}
        integers = {name: COMPRESSED._replace(mixes=False) for name, each in FORMATS.items() if each.family == "int4"}
        return eight_bits | {"mxfp4": _MXFP4, "nvfp4": MODELOPT} | integers
