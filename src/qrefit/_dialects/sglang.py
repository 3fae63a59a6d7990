"""For each format, the spelling that stock SGLang loads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from qrefit._dialects.compressed import BLOCKS, COMPRESSED
from qrefit._dialects.dialect import Dialect, Layers, Spelling, Tensors, formats_of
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


def _mxfp4_beside_fp8_tensors(entry: Entry, parts: Tensors) -> Tensors:
    return {"weight": parts["data"].view(torch.int8), "weight_scale_inv": parts["scale"].view(torch.float8_e8m0fnu)}


def _mxfp4_beside_fp8_config(layers: Layers) -> dict[str, Any]:
    return NATIVE.config(layers._replace(moe=None)) | {"routed_experts_quant_method": "mxfp4"}


_MXFP4_BESIDE_FP8 = Spelling(_mxfp4_beside_fp8_tensors, _mxfp4_beside_fp8_config, mixes=True)
_MXFP4 = Spelling(_mxfp4_tensors, _mxfp4_config)
_MXFP8_AS_FP8 = _with_float_scales(NATIVE, _native_fp8_config)
# SGLang has no NVIDIA kernel for compressed-tensors' own MXFP8.
_MXFP8_AS_BLOCKS = _with_float_scales(BLOCKS, BLOCKS.config)


def mixes_fp8_and_mxfp4(manifest: Manifest) -> bool:
    """This is the one pair of different formats that SGLang can serve."""
    return formats_of(manifest) == ("fp8", "mxfp4")


@dataclass(frozen=True)
class SGLangDialect(Dialect):
    """What stock SGLang loads, and what qrefit's plugin gives to its loader."""

    name = "sglang"
    mxfp8_as_fp8: bool = False  # MXFP8 is block FP8 with 1 x 32 blocks and float32 scales, which Hopper can run.
    compressed: bool = False  # FP8, and MXFP8 in that form, are spelled as compressed-tensors spells block FP8.
    mixed: bool = False  # MXFP4 experts stand beside block FP8, as in DeepSeek-V4.

    def for_formats(self, manifest: Manifest) -> "SGLangDialect":
        return replace(self, mixed=mixes_fp8_and_mxfp4(manifest))

    def for_model(self, manifest: Manifest) -> Dialect:
        config = manifest.config or {}
        as_llama = (config.get("text_config") or config).get("model_type") in _LOADED_AS_LLAMA
        return replace(self.for_formats(manifest), compressed=as_llama)

    @property
    def spellings(self) -> Mapping[str, Spelling]:
        if self.mixed:
            return {"fp8": NATIVE._replace(mixes=True), "mxfp4": _MXFP4_BESIDE_FP8}
        eight_bits = {"fp8": NATIVE, "mxfp8": _MXFP8_AS_FP8 if self.mxfp8_as_fp8 else NATIVE}
        if self.compressed:
            eight_bits = {"fp8": BLOCKS, "mxfp8": _MXFP8_AS_BLOCKS}
        integers = {name: COMPRESSED._replace(mixes=False) for name, each in FORMATS.items() if each.family == "int4"}
        return eight_bits | {"mxfp4": _MXFP4, "nvfp4": MODELOPT} | integers
