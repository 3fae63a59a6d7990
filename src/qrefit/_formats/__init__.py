"""Each number format in plain PyTorch. This is the definition: a kernel is only faster."""

from qrefit._errors import RecipeError
from qrefit._formats.format import Format, QuantizedTensor
from qrefit._formats.fp8 import FP8
from qrefit._formats.mx import MXFP4, MXFP8
from qrefit._formats.nvfp4 import NVFP4

__all__ = ["FORMATS", "Format", "QuantizedTensor", "get_format"]

FORMATS: dict[str, Format] = {format.name: format for format in (FP8, MXFP8, MXFP4, NVFP4)}


def get_format(name: str) -> Format:
    """The format of that name, in any letter case."""
    format = FORMATS.get(name.strip().lower()) if isinstance(name, str) else None
    if format is None:
        raise RecipeError(f"{name!r} is not a number format. Use one of {', '.join(FORMATS)}.")
    return format
