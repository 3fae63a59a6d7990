"""Each number format in plain PyTorch. This is the definition: a kernel is only faster."""

from qrefit._formats.format import FORMATS, Format, QuantizedTensor, families, get_format
from qrefit._formats.fp8 import FP8
from qrefit._formats.int4 import INT4, INT4_G128
from qrefit._formats.mx import MXFP4, MXFP8
from qrefit._formats.nvfp4 import NVFP4

__all__ = ["FORMATS", "Format", "QuantizedTensor", "families", "get_format"]

FORMATS.update({format.name: format for format in (FP8, MXFP8, MXFP4, NVFP4, INT4, INT4_G128)})
