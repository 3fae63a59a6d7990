"""Configurations of the kinds that are published: each is understood, or refused by the field at fault."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import qrefit
from qrefit import Recipe, RecipeError
from qrefit._cli import app
from qrefit._dialects import read_config
from qrefit._manifest import Manifest
from qrefit._weights.widened import open_source
from qrefit.engines.sglang import launch_args
from tests.tiny_models import tiny_config, tiny_model

FP4 = {"num_bits": 4, "type": "float", "group_size": 16}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
BLACKWELL = {"capability": (10, 0), "version": "1.0.1"}


def grouped(weights=FP4, inputs=FP4, targets=("Linear",)):
    return {"config_groups": {"group_0": {"weights": weights, "input_activations": inputs, "targets": list(targets)}}}


@pytest.fixture
def stating(tmp_path):
    def stating(quantization=None, family="qwen3_moe", **fields):
        config = json.loads(tiny_config(family).to_json_string()) | fields
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
        return tmp_path

    return stating


def overrides(folder, recipe=None, **arguments):
    return json.loads(launch_args(folder, recipe, **BLACKWELL | arguments)["json_model_override_args"])


def plan(folder, *options):
    return json.loads(CliRunner().invoke(app, ["plan", str(folder), "--json", *options]).stdout)


def test_a_format_stated_beside_the_configuration_is_read_with_its_cache(stating):
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["model.layers.0*"]}
    (stating() / "hf_quant_config.json").write_text("\ufeff" + json.dumps({"quantization": settings}))
    found = overrides(folder := stating())
    assert found["qrefit"]["prequantized"] and found["quantization_config"]["kv_cache_quant_algo"] == "FP8"
    expected = Manifest.resolve(folder, Recipe("nvfp4", "nvfp4", ["layers.0"])).digest
    assert found["qrefit"]["digest"] == plan(folder)["digest"] == expected and "nvfp4" in plan(folder)["stored"]
    with pytest.raises(RecipeError, match=r"hf_quant_config\.json"):
        overrides(folder, Recipe(), load_format="dummy")


def test_a_file_that_concerns_only_the_cache_leaves_the_weights_wide(stating):
    settings = {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    (stating() / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert not overrides(stating(), Recipe(moe="nvfp4"))["qrefit"]["prequantized"]


def test_an_fp8_checkpoint_is_not_served_without_any_format(stating):
    with pytest.raises(RecipeError, match="quantizes no layer"):
        overrides(stating(FP8, "llama"), Recipe(moe="mxfp4"))


def test_the_groups_say_more_than_the_label(stating):
    assert read_config(NVFP4 | grouped()) == Recipe("nvfp4", "nvfp4")
    assert read_config(NVFP4 | grouped(inputs=None)) == Recipe("nvfp4", "nvfp4", activations=False)
    assert read_config({"quantization": {"quant_algo": "MXFP8"}}) == Recipe("mxfp8", "mxfp8")
    scheme = {"num_bits": 8, "type": "float", "dynamic": False}
    assert overrides(stating(NVFP4 | {"kv_cache_scheme": scheme}))["quantization_config"]["kv_cache_scheme"] == scheme


@pytest.mark.parametrize("label", [NVFP4, {"quant_method": "compressed-tensors"}])
@pytest.mark.parametrize("targets", [[r"re:.*mlp\.(gate|up|down)_proj$"], ["re:.*gate_up_proj", "re:.*down_proj"]])
def test_targets_that_name_only_the_mlp_leave_attention_alone(stating, label, targets):
    folder = stating(label | grouped(FP4 | {"strategy": "tensor_group"}, targets=targets), "llama")
    expected = Manifest.resolve(folder, Recipe("nvfp4", ignore=["self_attn"])).digest
    assert overrides(folder)["qrefit"]["digest"] == plan(folder)["digest"] == expected


@pytest.mark.parametrize(
    ("quantization", "fields", "field"),
    [
        (FP8, {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8 | {"quant_algo": "MIXED_PRECISION"}, {}, "quant_algo"),
        (FP8 | {"fmt": "e5m2"}, {}, "fmt"),
        (FP8 | {"activation_scheme": "static"}, {}, "activation_scheme"),
        (NVFP4 | {"quant_algo": "FP8"}, {}, "quant_algo"),
        (NVFP4 | grouped(inputs=FP4 | {"num_bits": 8}), {}, "num_bits"),
        (NVFP4 | {"pre_quant_scale": True}, {}, "pre_quant_scale"),
        ({"quant_method": "compressed-tensors"} | grouped(FP4 | {"symmetric": False}), {}, "symmetric"),
    ],
)
def test_what_is_not_understood_is_named(stating, quantization, fields, field):
    folder = stating(quantization, **fields)
    with pytest.warns(UserWarning, match=f"cannot refit it.*`{field}`"):
        assert launch_args(folder, **BLACKWELL) == {"model_path": str(folder)}
    with pytest.raises(RecipeError, match=f"`{field}`"):
        launch_args(folder, Recipe("fp8", "fp8"), **BLACKWELL)
    assert f"`{field}`" in plan(folder)["stored"]


def test_a_type_of_its_own_goes_by_its_class(stating):
    recipe = Recipe("fp8", "int4")
    expected = Manifest.resolve(tiny_config("deepseek_v3"), recipe).digest
    assert Manifest.resolve(stating(None, "deepseek_v3", model_type="kimi_k2"), recipe).digest == expected


def test_verls_own_mode_is_a_recipe(tmp_path):
    qat = {"enable": True, "mode": "W4A16", "ignore_patterns": ["lm_head", "o_proj"]}
    sections = {"rollout": {"quantization": None}, "actor": {"qat": qat}}
    (tmp_path / "job.json").write_text(json.dumps({"actor_rollout_ref": sections}))
    assert Recipe.load(tmp_path / "job.json") == Recipe("nvfp4", "nvfp4", ["lm_head", "o_proj"], activations=False)


@pytest.fixture
def fp8(tmp_path):
    """A checkpoint in FP8, and a BF16 one of what transformers makes of it."""
    qrefit.save(tiny_model("qwen3_moe"), Recipe("fp8", "fp8"), tmp_path / "fp8")
    widening = transformers.FineGrainedFP8Config(dequantize=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", quantization_config=widening)
    model = tiny_model("qwen3_moe", 1)
    model.load_state_dict(loaded.state_dict())
    model.save_pretrained(tmp_path / "bf16")
    return tmp_path / "fp8", tmp_path / "bf16"


def test_an_fp8_checkpoint_is_a_source_for_another_format(fp8, tmp_path):
    (narrow, wide), recipe = fp8, Recipe(moe="int4")
    qrefit.save(wide, recipe, tmp_path / "expected")
    expected = load_file(tmp_path / "expected/model.safetensors")
    with pytest.warns(UserWarning, match="rounded once already"):
        qrefit.save(narrow, recipe, tmp_path / "saved")
        exported, source = dict(qrefit.export(narrow, recipe)), open_source(narrow)
    for found in (load_file(tmp_path / "saved/model.safetensors"), exported):
        assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)
    assert plan(tmp_path / "saved")["digest"] == plan(wide, "--moe", "int4")["digest"]
    with qrefit.connect(qrefit.EmbeddedEngine(wide, recipe, device="cpu")) as link:
        assert link.verify(source) == []


def test_an_fp8_checkpoint_of_an_unknown_class_is_read_from_its_headers(fp8):
    narrow, wide = fp8
    config = json.loads((narrow / "config.json").read_text()) | {"model_type": "own", "architectures": ["Own"]}
    (narrow / "config.json").write_text(json.dumps(config))
    assert plan(narrow)["digest"] == plan(wide, "--linear", "fp8", "--moe", "fp8")["digest"]


def test_an_fp8_weight_without_its_scales_is_refused(fp8):
    tensors = load_file(file := fp8[0] / "model.safetensors")
    del tensors["model.layers.1.self_attn.o_proj.weight_scale_inv"]
    save_file(tensors, file)
    with pytest.warns(UserWarning), pytest.raises(qrefit.QrefitError, match=r"lacks a scale.*1\.self_attn\.o_proj"):
        open_source(fp8[0])


def test_gpt_oss_is_refitted_as_it_is_published_if_there_is_a_recipe(tmp_path):
    stored = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    config = json.loads(transformers.GptOssConfig(num_hidden_layers=2).to_json_string())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": stored}))
    arguments = launch_args(tmp_path, Recipe(moe="mxfp4"), tp_size=4, **BLACKWELL)
    assert launch_args(tmp_path, Recipe(moe="mxfp4"), **BLACKWELL | arguments) == arguments
    found = json.loads(arguments["json_model_override_args"])
    assert found["qrefit"]["digest"] == plan(tmp_path)["digest"] and found["qrefit"]["prequantized"]
    assert (found["quantization_config"]["quant_method"], arguments["moe_runner_backend"]) == ("mxfp4", "marlin")
    with pytest.warns(UserWarning, match="no recipe"):
        assert launch_args(tmp_path, **BLACKWELL) == {"model_path": str(tmp_path)}
    with pytest.raises(RecipeError, match="every layer in MXFP4"):
        launch_args(tmp_path, Recipe(moe="mxfp4", ignore=["layers.0"]), load_format="dummy", **BLACKWELL)
