import re

import pytest
import transformers

from qrefit import Recipe, RecipeError
from qrefit._manifest import Manifest
from tests.tiny_models import tiny_config

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def entries(family, recipe, **overrides):
    return Manifest.resolve(tiny_config(family, **overrides), recipe).entries


def test_a_dense_misfit_stays_in_full_precision_alone():
    found = entries("llama", Recipe("mxfp8"), intermediate_size=80, num_hidden_layers=1)
    assert {e.name: e.reason for e in found if e.role == "linear" and not e.format} == {
        "model.layers.0.mlp.down_proj.weight": "80 inputs do not fill mxfp8's blocks of 32"
    }


@pytest.mark.parametrize(("format", "chosen"), [("mxfp4", None), ("nvfp4", "nvfp4"), ("fp8", "fp8")])
def test_a_misfit_expert_projection_takes_the_others_along(format, chosen):
    experts = [e for e in entries("qwen3_moe", Recipe(moe=format), moe_intermediate_size=80) if e.role == "expert"]
    assert {entry.format for entry in experts} == {chosen}
    assert chosen or all("80 inputs" in entry.reason for entry in experts)


@pytest.mark.parametrize("setting", ["ignore", "frozen"])
@pytest.mark.parametrize(
    ("pattern", "remedy"),
    [
        ("k_proj", "List model.layers.0.self_attn.q_proj, model.layers.0.self_attn.k_proj, model.layers.0.self_attn.v"),
        ("layers.1.mlp.experts.2", "List model.layers.1.mlp.experts,"),
        ("down_proj", "List model.layers.0.mlp.experts,"),
    ],
)
def test_a_pattern_may_not_split_what_engines_hold_as_one(setting, pattern, remedy):
    with pytest.raises(RecipeError, match=f"`{setting}` pattern '{pattern}'.*{re.escape(remedy)}"):
        entries("qwen3_moe", Recipe("fp8", "fp8", **{setting: [pattern]}))


def test_layers_that_have_no_format_cannot_be_split_by_ignore():
    assert any(entry.format for entry in entries("qwen3_moe", Recipe(moe="fp8", ignore=["k_proj"])))


@pytest.mark.parametrize(
    "patterns",
    [
        ["layers.1.mlp.experts", "layers.1.self_attn.qkv_proj"],
        [r"re:.*\.1\.mlp\.experts$", "*.1.self_attn.[qkv]_proj"],
        [*(f"layers.1.mlp.experts.{expert}" for expert in range(4)), r"re:.*1\.self_attn\.[qkv]_proj$"],
    ],
)
def test_whole_modules_can_be_ignored(patterns):
    found = entries("qwen3_moe", Recipe("fp8", "fp8", patterns))
    assert [e.name for e in found if e.format and e.layer.endswith("1")] == ["model.layers.1.self_attn.o_proj.weight"]
    assert sum(bool(e.format) for e in found if e.layer.endswith("0")) == 7


def test_a_frozen_quantized_weight_needs_its_bias_frozen():
    with pytest.raises(RecipeError, match=r"List model\.layers\.0\.self_attn\.o_proj in `frozen`"):
        entries("llama", Recipe("fp8", frozen=["o_proj.weight"]), attention_bias=True)
    found = entries("llama", Recipe("fp8", frozen=["0.self_attn.o_proj"]), attention_bias=True)
    assert [(e.name.rpartition(".")[2], e.format) for e in found if e.frozen] == [("bias", None), ("weight", "fp8")]


def test_only_a_pattern_that_matches_nothing_is_a_warning():
    recipe = Recipe("fp8", ignore=["lm_head", "self_atn", "embed_tokens"], frozen=["mtp.*"])
    with pytest.warns(UserWarning, match=r"`ignore` has a pattern that matches nothing in this model: 'self_atn'\."):
        entries("llama", recipe, tie_word_embeddings=True)


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_a_transposed_stack_stays_as_it_is_stored_unless_it_is_quantized(kind):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2)
    manifest = Manifest.resolve(config, Recipe(moe="fp8", ignore=["layers.0"]))
    stacks = [entry.layer for entry in manifest.entries if len(entry.shape) == 3]
    assert stacks == ["model.layers.0"] * 2 and {e.layer for e in manifest.entries if e.format} == {"model.layers.1"}
    assert Manifest.from_dict(manifest.to_dict()).sources == manifest.sources
