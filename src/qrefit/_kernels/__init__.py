"""The definition's bytes, fast: Triton on a GPU, vectorized threads on a CPU.

`out` is a flat uint8 buffer on the sources' device, and `dtype` is what a source is rounded to first. Only `quantize`
waits for the device.
"""

from qrefit._kernels.backends import copy_into, measure, quantize_into
from qrefit._kernels.jobs import NO_FAULT, Job, new_fault_flag
from qrefit._kernels.tensors import (
    check_weight,
    dequantize,
    fake_quantize,
    fake_quantize_input,
    matrix_amax,
    not_finite,
    quantize,
)

__all__ = [
    "NO_FAULT",
    "Job",
    "check_weight",
    "copy_into",
    "dequantize",
    "fake_quantize",
    "fake_quantize_input",
    "matrix_amax",
    "measure",
    "new_fault_flag",
    "not_finite",
    "quantize",
    "quantize_into",
]
