"""Every implementation gives the definition's bits for one tensor. The definition always runs on the CPU."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qrefit import QrefitError, QuantizedTensor, _kernels
from qrefit._formats import FORMATS, families
from tests.kernels.inputs import (
    RULES,
    assert_same_bits,
    assert_same_quantized,
    every_amax,
    every_value,
    every_value_in_blocks,
    seeded,
    weights,
)

INPUT_RULES = [("fp8", None), ("fp8", "round_up"), ("mxfp8", None), ("mxfp4", "even"), ("nvfp4", None)]
INPUT_RULES += [("mxfp8", "amax")]
VIEWS = {
    "transposed": lambda w: w.transpose(1, 2),
    "some rows": lambda w: w[:, 32:],
    "some columns": lambda w: w[:, :, 32:],
    "every other column": lambda w: w[:, :, ::2],
    "few rows of some columns": lambda w: w[:, :3, 32:],
    "unaligned": lambda w: w.flatten()[1 : 1 + 2 * 64 * 96].view(2, 64, 96),
    "repeated": lambda w: w[:1].expand(2, -1, -1),
}


def check(weight, name, rule=None):
    format = FORMATS[name]
    rule = format.rule(rule)
    expected = format.quantize(weight.cpu(), rule)
    actual = _kernels.quantize(weight, format, rule)
    assert_same_quantized(actual, expected)
    values = expected.dequantize(weight.dtype)
    assert_same_bits(_kernels.dequantize(actual, weight.dtype), values)
    assert_same_bits(_kernels.fake_quantize(weight, format, rule), values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_groups_of_128(device, dtype):
    weight = weights(2, 40, 384, dtype=dtype).to(device)
    for view in (weight, weight[:, 1:, 128:], weight.mT.contiguous().mT):
        check(view, "int4_g128")


@pytest.mark.parametrize(("name", "rule"), RULES)
def test_every_bfloat16_value(device, name, rule):
    check(every_value_in_blocks().to(device), name, rule)


@pytest.mark.parametrize("name", families())
def test_every_float16_value(device, name):
    check(every_value(torch.float16).view(-1, 256).to(device), name)


@pytest.mark.parametrize(("name", "rule"), RULES)
def test_matrices_of_every_size_of_value(device, name, rule):
    """One matrix for each few binades, so that scales for whole matrices and square blocks get tiny and huge too."""
    exponents = torch.tensor([-140, -130, -122, -116, -110, -104, -95, -70, -52, -50, 0, 60, 120, 127.9])
    values = (torch.rand(14, 16, 128, generator=seeded()) * 2 - 1).double() * 2 ** exponents[:, None, None].double()
    values[:, 8:] *= 2.0 ** -torch.arange(1, 24, 3)[:, None]
    check(values.bfloat16().to(device), name, rule)
    check(values.float().to(device), name, rule)


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_division_is_exact_at_ties(device, name):
    """Values within two float32 steps of each rounding boundary, under scales that are not powers of two."""
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = torch.cat([(grid[1:] + grid[:-1]) / 2, grid[-1:], grid[-1:]])
    sizes = (torch.rand(12, 1, 1, generator=seeded()) + 1) * 2.0 ** torch.arange(-114, 30, 12)[:, None, None]
    near = ((ties * sizes).view(torch.int32) + torch.arange(-2, 3, dtype=torch.int32)[:, None]).view(torch.float32)
    near[..., -2:] = 448 * sizes
    if name == "nvfp4":  # The boundaries are those of the block scales.
        near = (near[..., None] * torch.linspace(-6, 5, 16)).flatten(-2)
    check(near.to(device), name)


@pytest.mark.parametrize(("name", "rule"), RULES)
def test_zeros_keep_their_sign(device, name, rule):
    weight = torch.zeros(2, 130, 160, dtype=torch.bfloat16)
    weight[:, :, 1::3] = -0.0
    weight[1, 129, 159] = 3
    check(weight.to(device), name, rule)


@pytest.mark.parametrize("shape", [(1, 1), (129, 127), (2, 130, 136), (300, 8), (2, 3, 5, 1100)])
def test_ragged_fp8_edges(device, shape):
    check(weights(*shape).to(device), "fp8")


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", families())
def test_strided_input(device, name, view):
    check(VIEWS[view](weights(2, 160, 192).to(device)), name)


@pytest.mark.parametrize("name", families())
@settings(max_examples=12, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(count=st.integers(1, 3), rows=st.integers(1, 140), blocks=st.integers(1, 9), seed=st.integers(0, 2**16))
def test_any_shape(device, name, count, rows, blocks, seed):
    check(weights(count, rows, 32 * blocks, seed=seed).to(device), name)


@pytest.mark.parametrize("name", families())
def test_a_master_weight_is_rounded_first(device, name):
    format, master = FORMATS[name], weights(2, 40, 64, dtype=torch.float32)
    expected = format.quantize(master.bfloat16(), format.rules[0]).dequantize(torch.bfloat16)
    assert_same_bits(_kernels.fake_quantize(master.to(device), format, format.rules[0], dtype=torch.bfloat16), expected)


@pytest.mark.parametrize("amax", [[900.0, 7.0], [1e-30, 0.0]], ids=["larger", "too small"])
def test_a_given_amax_sets_the_global_scale(device, amax):
    format, weight, amax = FORMATS["nvfp4"], weights(2, 40, 64) * 2**20, torch.tensor(amax) * 2**20
    expected = format.quantize(weight, "amax", amax)
    assert_same_quantized(_kernels.quantize(weight.to(device), format, "amax", amax), expected)
    assert_same_bits(_kernels.fake_quantize(weight.to(device), format, "amax", amax), expected.dequantize(weight.dtype))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", families())
def test_values_that_are_not_finite_are_found_or_stay_visible(device, name, bad):
    format, weight = FORMATS[name], weights(3, 130, 160)
    weight[1, 129, 7] = bad
    with pytest.raises(QrefitError, match=f"up_proj holds {'NaN' if bad != bad else 'infinity'} in matrix 1"):
        _kernels.quantize(weight.to(device), format, format.rules[0], name="up_proj")
    values = _kernels.fake_quantize(weight.to(device), format, format.rules[0])
    assert values[1, 129, 7].isnan()
    assert_same_bits(values, format.fake_quantize(weight, format.rules[0]).bfloat16())


@pytest.mark.parametrize("name", families())
def test_every_code_is_decoded(device, name):
    format = FORMATS[name]
    data = torch.arange(256, dtype=torch.uint8).repeat(255, 1).view(format.data_dtype)
    shape = format.scale_shape(255, 256 * format.element.per_byte)
    codes = torch.arange(shape[0], dtype=torch.uint8)[:, None].expand(shape)
    is_byte = format.scale_dtype.itemsize == 1
    scale = codes.contiguous().view(format.scale_dtype) if is_byte else (codes + 0.3).to(format.scale_dtype)
    outer = torch.tensor(0.37) if format.has_global else None
    moved = QuantizedTensor(name, data.to(device), scale.to(device), outer)
    assert_same_bits(_kernels.dequantize(moved), QuantizedTensor(name, data, scale, outer).dequantize())


@pytest.mark.parametrize(("name", "rule"), INPUT_RULES)
def test_activations(device, name, rule):
    format, x = FORMATS[name], weights(2, 35, 160)
    x[0, 1], x[1, 2, 3], x[1, 3, 150] = 0, torch.nan, torch.inf
    for case in (x, x[..., :128].contiguous(), x[0, 5], x[:, :0], every_amax(128, stride=61)):
        actual = _kernels.fake_quantize_input(case.to(device), format, 0.004, rule)
        assert_same_bits(actual, format.fake_quantize_input(case, 0.004, rule))
    actual = _kernels.fake_quantize_input(x.to(device)[..., 32:], format, 0.004, rule)
    assert_same_bits(actual, format.fake_quantize_input(x[..., 32:], 0.004, rule))


@pytest.mark.parametrize("shape", [(300,), (300, 1), ()])
def test_nvfp4_activations_take_a_scale_for_each_row(device, shape):
    format, x, scale = FORMATS["nvfp4"], weights(300, 48), torch.rand(shape, generator=seeded()) / 100
    expected = format.fake_quantize_input(x, scale)
    assert_same_bits(_kernels.fake_quantize_input(x.to(device), format, scale.to(device)), expected)
    assert_same_bits(_kernels.fake_quantize_input(x.T.contiguous().to(device).T, format, scale.to(device)), expected)
