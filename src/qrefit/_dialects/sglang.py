"""For each format, the spelling that stock SGLang loads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from qrefit._dialects.compressed import COMPRESSED
from qrefit._dialects.dialect import Dialect, Layers, Spelling, Tensors
from qrefit._dialects.modelopt import MODELOPT
from qrefit._dialects.native import NATIVE
from qrefit._manifest import Entry


def _mxfp4_tensors(entry: Entry, parts: Tensors) -> Tensors:
    # SGLang drops experts named `weight_packed` without a word, and wants that name for dense layers.
    return {"weight" if entry.role == "expert" else "weight_packed": parts["data"], "weight_scale": parts["scale"]}


def _mxfp4_config(layers: Layers) -> dict[str, Any]:
    # The back end decides whether activations are quantized.
    return COMPRESSED.config(layers._replace(activations=False))


def _float_scale_tensors(entry: Entry, parts: Tensors) -> Tensors:
    # An E8M0 byte is a float32's exponent field, but for byte 0: 2^-127 is a subnormal.
    bits = (parts["scale"].to(torch.int32) << 23).clamp_(min=1 << 22)
    return NATIVE.tensors(entry, parts | {"scale": bits.view(torch.float32)})


def _float_scale_config(layers: Layers) -> dict[str, Any]:
    return NATIVE.config(layers) | {"quant_method": "fp8"}


_MXFP4 = Spelling(_mxfp4_tensors, _mxfp4_config)
_MXFP8_AS_FP8 = Spelling(_float_scale_tensors, _float_scale_config)


@dataclass(frozen=True)
class SGLangDialect(Dialect):
    """`mxfp8_as_fp8` spells MXFP8 as block FP8 with 1 x 32 blocks and float32 scales, which Hopper can run."""

    name = "sglang"
    mxfp8_as_fp8: bool = False

    @property
    def spellings(self) -> Mapping[str, Spelling]:
        mxfp8 = _MXFP8_AS_FP8 if self.mxfp8_as_fp8 else NATIVE
        return {"fp8": NATIVE, "mxfp8": mxfp8, "mxfp4": _MXFP4, "nvfp4": MODELOPT}
