"""The definition, against brute force and against the properties that the formats promise."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qrefit import QrefitError, RecipeError
from qrefit._formats import FORMATS, get_format
from qrefit._formats.elements import E2M1, E4M3
from tests.kernels.inputs import RULES, assert_same_bits, every_amax, every_value, weights

GRIDS = {
    E2M1: torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
    E4M3: torch.tensor([m / 512 for m in range(8)] + [(8 + m) * 2.0**e for e in range(-9, 6) for m in range(8)])[:-1],
}


def nearest(values, element):
    """By search: the closest magnitude, and of two that are as close the one with an even code."""
    grid = GRIDS[element].double()
    distance = (values.double().abs().clamp(max=1000)[..., None] - grid).abs()
    preference = (distance == distance.amin(-1, keepdim=True)) * (2 - torch.arange(len(grid)) % 2)
    return grid[preference.argmax(-1)].float().copysign(values)


@pytest.mark.parametrize("element", GRIDS, ids=["e2m1", "e4m3"])
def test_elements_round_to_nearest_even_and_saturate(element):
    ties = (GRIDS[element][1:] + GRIDS[element][:-1]) / 2
    near = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    values = torch.cat([every_value().float(), near, -near])
    assert_same_bits(element.round(values), nearest(values, element))


def test_the_even_index_is_the_low_nibble():
    assert E2M1.encode(torch.tensor([0.5, -6.0, -0.0, 1.5])).tolist() == [0xF1, 0x38]


@pytest.mark.parametrize("shape", [(128, 128), (130, 257), (1, 5)])
def test_fp8_block_by_block(shape):
    weight = weights(*shape)
    quantized = FORMATS["fp8"].quantize(weight, "amax")
    values = quantized.dequantize()
    assert quantized.scale.shape == FORMATS["fp8"].scale_shape(*shape)
    for top in range(0, shape[0], 128):
        for left in range(0, shape[1], 128):
            block = weight[top : top + 128, left : left + 128].float()
            scale = block.abs().max() / 448
            assert quantized.scale[top // 128, left // 128] == scale
            assert_same_bits(values[top : top + 128, left : left + 128], nearest(block / scale, E4M3) * scale)


@pytest.mark.parametrize("name", ["fp8", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("steps", [0, 1], ids=["bfloat16", "one float32 step above"])
def test_round_up_is_the_smallest_power_of_two_that_does_not_clip(name, steps):
    amax = every_value().float()
    amax = (amax[amax > 2.0**-110][::8].view(torch.int32) + steps).view(torch.float32)
    if name == "fp8":  # Its blocks are large.
        amax = amax[:64]
    scale = FORMATS[name].quantize(amax[:, None, None].expand(-1, 1, 32), "round_up").scale.flatten().double()
    scale = scale if name == "fp8" else 2 ** (scale - 127)
    assert (scale.frexp().mantissa == 0.5).all()
    assert (amax / scale <= FORMATS[name].element.largest).all()
    assert (amax / scale > FORMATS[name].element.largest / 2).all()


@pytest.mark.parametrize(("name", "rule"), RULES)
def test_zero_blocks_give_zeros_and_finite_scales(name, rule):
    weight = torch.zeros(2, 4, 256)
    weight[1, :, 128:] = 1
    quantized = FORMATS[name].quantize(weight, rule)
    assert quantized.scale.float().isfinite().all()
    assert (quantized.dequantize()[..., :128] == 0).all()
    if quantized.global_scale is not None:
        assert (1 / quantized.global_scale).isfinite().all()  # One checkpoint dialect stores the reciprocal.


@pytest.mark.parametrize(("name", "rule"), RULES)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(rows=st.integers(1, 140), blocks=st.integers(1, 6), seed=st.integers(0, 2**16), shift=st.integers(-30, 30))
def test_properties(name, rule, rows, blocks, seed, shift):
    format, weight = FORMATS[name], weights(2, rows, 32 * blocks, dtype=torch.float32, seed=seed)
    values = format.quantize(weight, rule).dequantize()
    assert_same_bits(format.quantize(weight[1], rule).dequantize(), values[1])
    mirrored = -values * 2.0**shift
    if format.weight_only:
        mirrored += 0.0  # Integers have one zero.
    assert_same_bits(format.quantize(-weight * 2.0**shift, rule).dequantize(), mirrored)
    bound = {"e4m3": 1 / 8, "e2m1": 1 / 4}["e4m3" if format.element is E4M3 else "e2m1"]
    assert (values - weight).abs().max() <= bound * weight.abs().max()


@pytest.mark.parametrize(("name", "width", "cols"), [("fp8", 128, 200), ("mxfp8", 32, 64)])
def test_activations_with_float_scales(name, width, cols):
    x = weights(5, cols).float()
    for left in (0, width):
        group = x[:, left : left + width]
        amax = group.abs().amax(1, keepdim=True)
        expected = nearest(group * (torch.tensor(448.0) / amax), E4M3) * (amax * (1 / 448))
        assert_same_bits(FORMATS[name].fake_quantize_input(x, rule="amax")[:, left : left + width], expected)


def test_mxfp4_weights_take_mxfp8_activations():
    x = every_amax(32, stride=97)
    expected = FORMATS["mxfp8"].quantize(x, "round_up").dequantize(x.dtype)
    assert_same_bits(FORMATS["mxfp4"].fake_quantize_input(x, rule="even"), expected)


def test_nvfp4_activations_saturate_and_vanish_outside_the_static_range():
    x = torch.tensor([1e4, 3.0, 1e-4])[:, None].expand(3, 16)
    assert FORMATS["nvfp4"].fake_quantize_input(x, 0.5)[:, 0].tolist() == [448 * 6 * 0.5, 3.0, 0.0]
    with pytest.raises(QrefitError, match="static input scale"):
        FORMATS["nvfp4"].fake_quantize_input(x)


def test_names_and_rules():
    assert get_format("MXfp4") is FORMATS["mxfp4"]
    assert [format.rule(None) for format in FORMATS.values()] == ["amax", "round_up", "even", "amax", "amax", "amax"]
    assert FORMATS["mxfp8"].rule("FLOOR") == "floor"
    with pytest.raises(RecipeError, match="'int3' is not a number format"):
        get_format("int3")
    with pytest.raises(RecipeError, match="nvfp4 has no scale rule 'even'"):
        FORMATS["nvfp4"].rule("even")
