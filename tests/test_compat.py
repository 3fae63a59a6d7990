from types import SimpleNamespace

import pytest
import torch

from qrefit import quantize
from qrefit.compat import quant_weights_by_name, should_quantize_param

NAME = "model.layers.0.mlp.up_proj.weight"
CONFIG = {"weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.layers.0.self_attn.Q_Proj.weight", True),
        ("model.visual.blocks.0.mlp.linear_fc1.weight", True),
        ("model.layers.0.mlp.shared_expert_gate.weight", True),
        ("decoder.layers.0.fc2.weight", True),
        ("model.layers.0.self_attn.q_proj.bias", False),
        ("model.layers.0.self_attn.q_proj.WEIGHT", False),
        ("model.layers.0.mlp.gate.weight", False),
        ("model.layers.0.mlp.Norm.weight", False),
        ("h.0.mlp.ln_1.weight", False),
        ("lm_head.fc1.weight", False),
        ("embeddings.mlp.weight", False),
        ("model.layers.0.block_sparse_moe.experts.0.w1.weight", False),
    ],
)
def test_names(name, expected):
    assert should_quantize_param(name) is expected


@pytest.mark.parametrize("config", [CONFIG, SimpleNamespace(**CONFIG)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_are_cast_and_quantized_lazily(config, dtype):
    weight, norm = torch.randn(130, 256), torch.ones(4)
    source = iter([(NAME, weight), ("norm.weight", norm), ("last", norm)])
    pairs = quant_weights_by_name(source, config, dtype)
    (name, data), (scale_name, scale), (_, passed) = next(pairs), next(pairs), next(pairs)
    expected = quantize(weight.to(dtype), "fp8")
    assert (name, scale_name, next(source)[0]) == (NAME, NAME + "_scale_inv", "last")
    assert torch.equal(data.view(torch.uint8), expected.data.view(torch.uint8)) and torch.equal(scale, expected.scale)
    assert passed is norm


def test_other_block_sizes():
    weight = torch.randn(4, 96).bfloat16()
    (_, data), (_, scale) = quant_weights_by_name({NAME: weight}, {"weight_block_size": (2, 32)})
    torch.testing.assert_close(scale, weight.float().view(2, 2, 3, 32).abs().amax((1, 3)) / 448)
    values = data.float() * scale.repeat_interleave(2, 0).repeat_interleave(32, 1)
    torch.testing.assert_close(values, weight.float(), rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("block", [128, 64])
@pytest.mark.parametrize("weight", [torch.ones(8), torch.ones(2, 8, 8), torch.full((8, 8), torch.nan)])
def test_a_failure_is_logged_and_the_original_passed_on(weight, block, caplog):
    [(name, passed)] = quant_weights_by_name([(NAME, weight)], {"weight_block_size": [block, block]})
    assert name == NAME and passed is weight
    assert [(record.levelname, NAME in record.getMessage()) for record in caplog.records] == [("ERROR", True)]


@pytest.mark.parametrize("config", [{}, object(), {"weight_block_size": 128}, {"weight_block_size": [0, 128]}])
def test_a_bad_block_size_is_a_value_error(config):
    with pytest.raises(ValueError, match="weight_block_size"):
        list(quant_weights_by_name([], config))
