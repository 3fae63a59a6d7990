"""The public functions on one tensor."""

import pytest
import torch

import qrefit
from qrefit import _kernels
from qrefit._formats import FORMATS
from tests.kernels.inputs import RULES, assert_same_bits, weights

FUNCTIONS = [qrefit.quantize, qrefit.fake_quantize]


@pytest.mark.parametrize(("name", "rule"), RULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fake_quantize_is_a_round_trip_with_a_straight_through_gradient(name, rule, dtype):
    weight, gradient = weights(2, 3, 20, 64, dtype=dtype).requires_grad_(), weights(2, 3, 20, 64, dtype=dtype, seed=1)
    values = qrefit.fake_quantize(weight, name.upper(), scale_rule=rule)
    assert_same_bits(values, qrefit.quantize(weight, name, scale_rule=rule).dequantize(dtype))
    values.backward(gradient)
    assert_same_bits(weight.grad, gradient)


@pytest.mark.parametrize(
    ("name", "data", "scale", "global_scale"),
    [
        ("fp8", (2, 130, 160), (2, 2, 2), None),
        ("mxfp8", (2, 130, 160), (2, 130, 5), None),
        ("mxfp4", (2, 130, 80), (2, 130, 5), None),
        ("nvfp4", (2, 130, 80), (2, 130, 10), (2,)),
    ],
)
def test_shapes(name, data, scale, global_scale):
    quantized = qrefit.quantize(weights(2, 130, 160), name)
    assert (quantized.data.shape, quantized.scale.shape) == (data, scale)
    assert getattr(quantized.global_scale, "shape", None) == global_scale
    assert quantized.dequantize().dtype == torch.float32
    assert qrefit.quantize(weights(0, 130, 160), name).dequantize().shape == (0, 130, 160)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.ones(32), r"shape \[32\]"),
        (torch.ones(0, 32), "non-empty"),
        (torch.ones(4, 48), "48 columns, and mxfp8 needs a multiple of 32"),
        (torch.ones(4, 32, dtype=torch.int32), "torch.int32"),
        (torch.ones(4, 32).to(torch.float8_e4m3fn), "unquantized"),
        (torch.ones(4, 32).to_sparse(), "no plain storage"),
        (torch.ones(4, 32).numpy(), "ndarray"),
        (torch.full((4, 32), torch.nan), "holds NaN"),
        (torch.full((2, 4, 32), -torch.inf), "holds infinity in matrix 0"),
    ],
)
def test_bad_weights_are_refused(function, weight, message):
    with pytest.raises(qrefit.QrefitError, match=message):
        function(weight, "mxfp8")


def test_parts_that_do_not_belong_together_are_refused():
    quantized = qrefit.quantize(weights(4, 64), "mxfp8")
    with pytest.raises(qrefit.QrefitError, match="not one mxfp8 tensor"):
        _kernels.dequantize(qrefit.QuantizedTensor("mxfp8", quantized.data, quantized.scale[:2]))


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_torch_compile_keeps_the_bits_and_the_gradient(name):
    weight, x = weights(20, 64).requires_grad_(), weights(3, 64, seed=1)

    def forward(weight, x):
        return qrefit.fake_quantize(weight, name), _kernels.fake_quantize_input(x, FORMATS[name], 0.01)

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")(weight, x)
    for actual, expected in zip(compiled, forward(weight, x), strict=True):
        assert_same_bits(actual, expected)
    compiled[0].sum().backward()
    assert (weight.grad == 1).all()
