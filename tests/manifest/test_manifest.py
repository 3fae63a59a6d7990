import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qrefit import Recipe, RecipeError
from qrefit._manifest import Manifest
from tests.tiny_models import FAMILIES, tiny_config, tiny_model

RECIPE = Recipe("mxfp8", "nvfp4")
ATTENTION = "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"
MIXTRAL_EXPERTS = "block_sparse_moe.experts.{}.w1 block_sparse_moe.experts.{}.w2 block_sparse_moe.experts.{}.w3"


def mlp(prefix):
    return f"{prefix}.gate_proj {prefix}.up_proj {prefix}.down_proj"


CHOSEN = {
    "llama": (f"{ATTENTION} {mlp('mlp')}", ""),
    "qwen3": (f"{ATTENTION} {mlp('mlp')}", ""),
    "qwen3_moe": (ATTENTION, mlp("mlp.experts.{}")),
    "qwen3_5_moe": (
        f"{ATTENTION} {mlp('mlp.shared_expert')} linear_attn.in_proj_qkv linear_attn.in_proj_z linear_attn.in_proj_a "
        "linear_attn.in_proj_b linear_attn.out_proj",
        mlp("mlp.experts.{}"),
    ),
    "mixtral": (ATTENTION, MIXTRAL_EXPERTS),
    "deepseek_v3": (
        "self_attn.q_a_proj self_attn.q_b_proj self_attn.kv_a_proj_with_mqa self_attn.kv_b_proj self_attn.o_proj "
        f"{mlp('mlp')} {mlp('mlp.shared_experts')}",
        mlp("mlp.experts.{}"),
    ),
    "granitemoe": (ATTENTION, MIXTRAL_EXPERTS),
}
# The same under every version of transformers, or a trainer could not connect to an engine that has another.
DIGESTS = {
    "llama": "b78faa0185de",
    "qwen3": "4fef4a619338",
    "qwen3_moe": "91465ffe6846",
    "qwen3_5_moe": "0adf69d7847f",
    "mixtral": "6a4c1d5d958a",
    "deepseek_v3": "a53162678c24 ca36e4cc26aa",  # Later releases of transformers keep its router in float32.
    "granitemoe": "e80e57930959",
}


def modules(manifest, format):
    names = (entry.name.removesuffix(".weight") for entry in manifest.entries if entry.format == format)
    return {re.sub(r"^model\.(language_model\.)?layers\.\d+\.", "", name) for name in names}


def by_member(manifest, tensors):
    found = {}
    for name, tensor in tensors.items():
        assert tensor.shape == manifest.sources[name].shape
        for piece in manifest.sources[name].pieces:
            entry = manifest.entries[piece.entry]
            for index, member in enumerate(piece.cut(tensor).reshape(-1, *entry.shape), piece.first):
                assert found.setdefault(entry.member_name(index), member) is member
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_the_language_models_projections_are_chosen_and_nothing_else(family):
    manifest = Manifest.resolve(tiny_config(family), RECIPE)
    linear, experts = CHOSEN[family]
    assert modules(manifest, "mxfp8") == set(linear.split())
    assert modules(manifest, "nvfp4") == set(experts.split())
    assert manifest.digest[:12] in DIGESTS[family].split()
    assert [index for indices in manifest.layers.values() for index in indices] == list(range(len(manifest.entries)))


@pytest.mark.parametrize("family", FAMILIES)
def test_names_in_memory_and_in_the_checkpoint_lead_to_the_same_values(family, tmp_path):
    model = tiny_model(family, **({"moe_intermediate_size": 64} if "qwen3_" in family else {"intermediate_size": 64}))
    model.save_pretrained(tmp_path)
    manifest = Manifest.resolve(tmp_path, RECIPE)
    assert {Manifest.resolve(given, RECIPE).digest for given in (model, model.config, manifest.config)} == {
        manifest.digest
    }
    received = Manifest.from_dict(json.loads(json.dumps(manifest.to_dict())))
    assert (received.entries, received.recipe, received.sources) == (manifest.entries, RECIPE, manifest.sources)

    in_memory = by_member(manifest, model.state_dict())
    on_disk = by_member(manifest, load_file(tmp_path / "model.safetensors"))
    assert len(in_memory) == len(on_disk) == sum(entry.count for entry in manifest.entries)
    assert all(torch.equal(in_memory[name], on_disk[name]) for name in on_disk)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unknown_architecture_is_resolved_from_the_headers(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    known = Manifest.resolve(tmp_path, RECIPE)
    (tmp_path / "config.json").write_text('{"model_type": "tomorrow"}')
    unknown = Manifest.resolve(tmp_path, RECIPE)
    assert unknown.differences(known) == []
    assert Manifest.from_dict(unknown.to_dict()).sources == unknown.sources


def test_a_gap_among_the_experts_of_a_checkpoint_is_named(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_file({f"h.0.experts.{i}.w2.weight": torch.ones(32, 32) for i in (0, 2)}, tmp_path / "model.safetensors")
    with pytest.raises(RecipeError, match=r"experts\.1\.w2\.weight is missing"):
        Manifest.resolve(tmp_path, RECIPE)


def test_fusion_groups():
    groups = {}
    for family in ("qwen3_5_moe", "deepseek_v3", "mixtral"):
        for entry in Manifest.resolve(tiny_config(family), RECIPE).entries:
            if entry.group:
                groups.setdefault((family, entry.group), []).append(entry.name.split(".")[-2])
    assert {" ".join(leaves) for leaves in groups.values()} == {
        "q_proj k_proj v_proj",
        "gate_proj up_proj",
        "w1 w3",
        "q_a_proj kv_a_proj_with_mqa",
        "in_proj_qkv in_proj_z",
        "in_proj_b in_proj_a",
    }


@pytest.mark.parametrize(("stated", "computed"), [("float32", torch.bfloat16), ("float16", torch.float16)])
def test_dtypes(stated, computed):
    entries = Manifest.resolve(tiny_config("deepseek_v3", dtype=stated), RECIPE).entries
    kept = {"e_score_correction_bias"}
    kept |= {"weight"} if "gate.weight" in transformers.DeepseekV3ForCausalLM._keep_in_fp32_modules_strict else set()
    assert {entry.name: entry.dtype for entry in entries if entry.dtype != computed} == {
        f"model.layers.1.mlp.gate.{name}": torch.float32 for name in kept
    }


def test_a_tied_head_is_accepted_and_not_sent():
    manifest = Manifest.resolve(tiny_config("llama", tie_word_embeddings=True), RECIPE)
    assert manifest.sources["lm_head.weight"] == ((256, 256), ())
    assert "lm_head" not in manifest.layers


def test_a_trainer_may_hold_only_the_language_model():
    config = tiny_config("qwen3_5_moe")
    manifest = Manifest.resolve(config, Recipe(frozen=["visual"]))
    with torch.device("meta"):
        names = transformers.Qwen3_5MoeForCausalLM(config.text_config).state_dict()
    sent = {piece.entry for name in names for piece in manifest.sources[name].pieces}
    assert sent == {index for index, entry in enumerate(manifest.entries) if not entry.frozen}


def test_infinity_in_a_configuration_survives_strict_json():
    config = transformers.AutoConfig.for_model("mamba2", num_hidden_layers=1).to_dict()
    assert config["time_step_limit"][1] == float("inf")
    manifest = Manifest.resolve(config, RECIPE)
    received = Manifest.from_dict(json.loads(json.dumps(manifest.to_dict(), allow_nan=False)))
    assert received.sources == manifest.sources


def test_extras():
    manifest = Manifest.resolve(tiny_config("deepseek_v3", num_nextn_predict_layers=1), RECIPE)
    for name in ("model.layers.2.eh_proj.weight", "mtp.fc.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"):
        assert manifest.is_extra(name)
    for name in ("model.layers.3.eh_proj.weight", "model.layers.1.typo.weight", "model.norm.weight"):
        assert not manifest.is_extra(name)


def test_deepseek_v3_at_full_size():
    manifest = Manifest.resolve(transformers.DeepseekV3Config(), Recipe("fp8", "fp8"))
    assert sum(entry.count for entry in manifest.entries if entry.role == "expert") == 58 * 256 * 3
    assert manifest.sources["model.layers.60.mlp.experts.255.down_proj.weight"].shape == (7168, 2048)
    assert len(json.dumps(manifest.to_dict())) < 150_000


@pytest.mark.parametrize(
    ("other", "line"),
    [
        (Recipe("fp8", "nvfp4"), r"format mxfp8 here, fp8 there: \S+o_proj\.weight and 1 like it"),
        (Recipe("mxfp8", "nvfp4", scale_rule="floor"), "rule round_up here, floor there"),
        (Recipe("mxfp8", "nvfp4", activations=False), "activations True here, False there"),
        (Recipe("mxfp8", "nvfp4", ["layers.1.mlp"]), r"format nvfp4 here, none there: \S+1\.mlp\.experts\.\*\.gate"),
        (Recipe("mxfp8", "nvfp4", frozen=["lm_head"]), r"frozen False here, True there: lm_head\.weight$"),
    ],
)
def test_two_recipes_differ_in_digest_and_say_how(other, line):
    manifest = Manifest.resolve(tiny_config("qwen3_moe"), RECIPE)
    changed = manifest.with_recipe(other)
    assert changed.entries == Manifest.resolve(tiny_config("qwen3_moe"), other).entries
    assert changed.digest != manifest.digest == changed.with_recipe(RECIPE).digest
    assert re.match(line, *manifest.differences(changed))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ("{", "Cannot read"),
        ("[" * 100_000, "Cannot read"),
        ('{"model_type": "tomorrow"}', "does not know the model type 'tomorrow'"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "cannot build this llama model"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000000}', "the limit is 4,096"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_models_are_named(config, message, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(RecipeError, match=message):
        Manifest.resolve(tmp_path, RECIPE)


@pytest.mark.parametrize("damage", [{"version": 0}, {"kinds": []}, {"entries": [["a"]]}, {"recipe": {"new": 1}}])
def test_a_damaged_manifest_is_refused(damage):
    with pytest.raises(RecipeError, match="one version of qrefit"):
        Manifest.from_dict(Manifest.resolve(tiny_config("llama"), RECIPE).to_dict() | damage)
