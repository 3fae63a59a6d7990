"""The definition gives torchao's bytes."""

import pytest
import torch

from qrefit._formats import FORMATS
from tests.kernels.inputs import assert_same_bits, every_amax, every_value_in_blocks, weights

MODES = {"floor": "FLOOR", "round_up": "RCEIL", "even": "EVEN"}
INPUTS = {
    "every value": every_value_in_blocks,
    "every amax": lambda: every_amax(32),
    "zeros": lambda: torch.zeros(2, 64, dtype=torch.bfloat16).copysign(torch.tensor([[1], [-1]])),
    "float32": lambda: weights(64, 256, dtype=torch.float32),
}


@pytest.mark.parametrize("case", INPUTS)
@pytest.mark.parametrize("rule", MODES)
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_mx(name, rule, case):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    weight, element = INPUTS[case](), torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2
    scale, data = mx.to_mx(weight, element, 32, mx.ScaleCalculationMode[MODES[rule]])
    quantized = FORMATS[name].quantize(weight, rule)
    assert_same_bits(quantized.scale, scale.view(torch.uint8))
    assert_same_bits(quantized.data, data)
    assert_same_bits(quantized.dequantize(), mx.to_dtype(data, scale, element, 32, torch.float32))


@pytest.mark.parametrize("case", ["every value", "every amax", "float32"])
@pytest.mark.parametrize("limit", [1e-20, 3.0, 1e38])
def test_nvfp4(case, limit):
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    weight = INPUTS[case]().clamp(-limit, limit)
    global_scale = nv.per_tensor_amax_to_scale(weight.abs().max())
    scale, data = nv.nvfp4_quantize(weight, 16, global_scale)
    quantized = FORMATS["nvfp4"].quantize(weight, "amax")
    assert_same_bits(quantized.global_scale, global_scale)
    assert_same_bits(quantized.scale, scale)
    assert_same_bits(quantized.data, data)


def test_fp8():
    primitives = pytest.importorskip("torchao.quantization.quant_primitives")
    weight = weights(256, 384).float()
    scale = primitives._choose_scale_float8(weight, [128, 128])
    quantized = FORMATS["fp8"].quantize(weight, "amax")
    assert_same_bits(quantized.scale, scale)
    assert_same_bits(quantized.data, primitives._quantize_affine_float8(weight, scale))
