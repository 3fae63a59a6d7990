import pytest
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import qrefit
from qrefit import Recipe, RecipeError
from qrefit._dialects import SGLangDialect
from qrefit._manifest import Manifest
from qrefit.engines._respell import respelled

PLAIN, AS_FP8 = SGLangDialect(), SGLangDialect(mxfp8_as_fp8=True)
MXFP8 = Recipe("mxfp8", "mxfp8")


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 32, "vocab_size": 16, "num_hidden_layers": 1}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 1}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **counts)).bfloat16()


@pytest.mark.parametrize(
    ("recipe", "stored", "served"),
    [
        (Recipe("fp8", "fp8"), "native", PLAIN),
        (MXFP8, "compressed-tensors", PLAIN),
        (MXFP8, "compressed-tensors", AS_FP8),
        (MXFP8, AS_FP8, PLAIN),
        (Recipe("mxfp4", "mxfp4"), "compressed-tensors", PLAIN),
        (Recipe("nvfp4", "nvfp4"), "compressed-tensors", PLAIN),
        (Recipe(moe="nvfp4", activations=False), "modelopt", PLAIN),
    ],
)
def test_any_dialect_becomes_the_engines(model, recipe, stored, served):
    found = dict(respelled(qrefit.export(model, recipe, dialect=stored), Manifest.resolve(model, recipe), served))
    expected = dict(qrefit.export(model, recipe, dialect=served))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        # The reciprocal of a reciprocal may be off in its last bit.
        torch.testing.assert_close(found[name].float(), tensor.float(), rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("leaf", "tensor", "message"),
    [("weight", torch.ones(64, 64), "says mxfp8"), ("weight_scale_inv", torch.full((64, 2), 0.3), "powers of two")],
)
def test_refuses_tensors_that_belie_the_configuration(model, leaf, tensor, message):
    with pytest.raises(RecipeError, match=message):
        list(respelled([(f"model.layers.0.self_attn.o_proj.{leaf}", tensor)], Manifest.resolve(model, MXFP8), PLAIN))
