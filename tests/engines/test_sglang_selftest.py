"""The self-test's verdict must fail for each kind of fault. tests/sglang runs the command on real engines."""

import copy
import math

import pytest
import transformers

from qrefit import RecipeError
from qrefit._selftest.judge import judge
from qrefit._selftest.shrink import shrunken

SCRATCH = "model.layers.0.mlp.experts.cutlass_moe_params.a_ptrs"


def state(version, address):
    decoded = [[[-1.0 - version, 10 * version + step] for step in range(8)] for _ in range(4)]
    return {"decoded": decoded, "census": [{"w": [address, f"hash{version}"], SCRATCH: [address + 1, str(address)]}]}


@pytest.fixture
def live():
    usage = [{"device_bytes": 100, "rss_bytes": 1 << 30, "open_files": 40} for _ in range(2)]
    checks = [{"k3": 0.01, "distance": 0.1, "bound": 0.2, "fault": None} for _ in range(3)]
    states = [state(version, 64) for version in (0, 1, 0, 0)]
    return {"states": states, "checks": checks, "usage": [usage, copy.deepcopy(usage)]}


def failed(live, b=1):
    return [check.name for check in judge(live, state(0, 128), state(b, 256), syncs=9) if not check.passed]


def test_a_faithful_refit_passes_despite_noise_and_a_near_tie(live):
    assert failed(live) == []
    live["states"][1]["decoded"][0][3:] = [[-2.03, 99]] + [[-5.0, 98]] * 4
    assert failed(live) == []


@pytest.mark.parametrize(
    ("path", "value", "name"),
    [
        (("states", 1, "census", 0, "w", 1), "hash0", "refit to B: live bytes"),
        (("states", 2, "census", 0, "w", 0), 65, "refit to A: addresses"),
        (("states", 1, "decoded"), state(0, 0)["decoded"], "refit to B: decoding"),
        (("states", 1, "decoded", 2, 5, 0), -2.2, "refit to B: decoding"),
        (("states", 1, "decoded", 2, 5, 0), math.nan, "refit to B: decoding"),
        (("states", 1, "decoded"), [[[-2.0, 99]] * 8] * 4, "refit to B: decoding"),
        (("checks", 0, "fault"), "It does not compute this model.", "start on A: transformers"),
        (("usage", 1, 0, "device_bytes"), 101, "9 more syncs: device bytes"),
        (("usage", 1, 0, "rss_bytes"), 2 << 30, "9 more syncs: rss bytes"),
        (("usage", 1, 1, "open_files"), 41, "9 more syncs: open files"),
    ],
)
def test_each_fault_fails_its_check(live, path, value, name):
    holder = live
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = value
    assert failed(live) == [name]


def test_equal_references_prove_nothing(live):
    live["states"][1] = state(0, 64)
    assert failed(live, b=0) == ["A and B differ"]


def test_a_shrunken_model_keeps_every_kind_of_layer_and_its_ragged_blocks():
    deepseek = transformers.DeepseekV3Config(intermediate_size=18432 + 64, eos_token_id=[128000, 1]).to_dict()
    small = shrunken(deepseek | {"quantization_config": {"quant_method": "fp8"}, "num_nextn_predict_layers": 1}, 2)
    assert (small["num_hidden_layers"], small["first_k_dense_replace"], small["n_routed_experts"]) == (4, 3, 32)
    assert (small["hidden_size"], small["intermediate_size"], small["moe_intermediate_size"]) == (7168, 576, 512)
    assert (small["eos_token_id"], small["num_nextn_predict_layers"]) == ([1023, 1], 0)
    assert "quantization_config" not in small

    hybrid = shrunken(transformers.Qwen3_5MoeConfig().to_dict(), 1)["text_config"]
    assert hybrid["layer_types"] == ["linear_attention"] * 3 + ["full_attention"]
    with pytest.raises(RecipeError, match="cannot shrink this model below"):
        shrunken(transformers.LlamaConfig(hidden_size=65536, num_attention_heads=512).to_dict(), 1)
