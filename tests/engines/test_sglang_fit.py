"""Layers that SGLang cannot serve in their format stay wide, in the launch, in the plan and in the trainer."""

import json
from types import SimpleNamespace

import pytest
import transformers
from typer.testing import CliRunner

import qrefit
from qrefit import Recipe, RecipeError
from qrefit._cli import app
from qrefit._manifest import Manifest
from qrefit.engines.sglang import launch_args
from qrefit.engines.sglang._configuration import served_manifest
from qrefit.engines.sglang._settings import Settings
from tests.tiny_models import tiny_config, tiny_model

FP8 = Recipe("fp8", "fp8")
SPLIT = {"tp_size": 2, "ep_size": 2, "capability": (9, 0), "version": "1.0.1"}
NARROW = {"shared_expert_intermediate_size": 128}


@pytest.fixture
def folder(tmp_path):
    """Two ranks would each get 64 rows of its shared experts."""
    tiny_config("qwen3_5_moe", **NARROW).save_pretrained(tmp_path)
    return tmp_path


def served(folder, recipe=FP8, **arguments):
    with pytest.warns(UserWarning, match="stay in full precision") as caught:
        arguments = launch_args(folder, recipe, **SPLIT | arguments)
    assert len(caught) == 1
    overrides = json.loads(arguments["json_model_override_args"])
    return arguments, served_manifest(folder, overrides, Settings.from_server_args(SimpleNamespace(**arguments)).recipe)


def test_only_what_the_split_cuts_stays_wide(folder):
    arguments, manifest = served(folder)
    assert manifest.digest == Manifest.resolve(folder, Recipe("fp8", "fp8", ["shared_expert"])).digest
    assert sorted(manifest.recipe.ignore) == [f"mlp.shared_expert.{name}_proj" for name in ("down", "gate", "up")]
    assert all("shards of 64" in e.reason for e in manifest.entries if ".shared_expert." in e.name)
    assert Manifest.from_dict(json.loads(json.dumps(manifest.to_dict()))).wide == manifest.wide
    assert served(folder, **arguments)[0] == arguments


def test_a_layer_that_fits_is_not_taken_along_with_its_namesake(tmp_path):
    tiny_config("deepseek_v3").save_pretrained(tmp_path)
    manifest = served(tmp_path, Recipe("fp8", "fp8", ["layers.1.mlp.shared_experts.down_proj"]), tp_size=1, ep_size=1)[
        1
    ]
    wide = {e.name.split(".", 2)[2] for e in manifest.entries if e.role == "linear" and not e.format}
    assert wide == {f"1.mlp.shared_experts.{name}_proj.weight" for name in ("down", "gate", "up")}


def test_it_is_an_error_for_most_of_a_recipe_or_for_what_a_checkpoint_holds(folder):
    with pytest.raises(RecipeError, match=r"experts.*raise ep_size"):
        launch_args(folder, FP8, **SPLIT | {"tp_size": 4, "ep_size": 1})
    stored = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": stored}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(RecipeError, match=r"shared_expert.*cuts fp8's blocks"):
        launch_args(folder, **SPLIT)


def test_the_trainer_follows(folder, monkeypatch):
    manifest, model = served(folder)[1], tiny_model("qwen3_5_moe", **NARROW)
    model.save_pretrained(folder)
    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "resolve", lambda *_, **__: manifest)
        engine = qrefit.EmbeddedEngine(folder, FP8, device="cpu")
    with qrefit.connect(engine, recipe=FP8) as link:
        qrefit.enable_qat(model, FP8)
        with pytest.raises(qrefit.SyncError, match=r"engine has added.*shared_expert.*link\.recipe"):
            link.sync(model)
        qrefit.enable_qat(model, link.recipe)
        link.sync(model)
        assert link.check(model).k3 < 1e-4


@pytest.mark.parametrize("options", ["--gpu H100", "--engine SGLang --gpu 9.0", ""])
def test_the_plan_shows_what_the_launch_does(folder, options):
    command = f"plan {folder} --linear fp8 --moe fp8 --tp-size 2 --ep-size 2 --json {options}"
    plan = json.loads(CliRunner().invoke(app, command.split()).stdout)
    arguments, manifest = served(folder)
    assert plan["digest"] == manifest.digest and any("shards of 64" in group["reason"] for group in plan["groups"])
    assert not options or plan["launch"]["moe_runner_backend"] == arguments["moe_runner_backend"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--engine tgi", "sglang or vllm"), ("--gpu fast", "h100"), ("--gpu a100 --moe fp8", "SM80")],
)
def test_the_plan_refuses_what_a_launch_would(folder, options, cause):
    result = CliRunner().invoke(app, f"plan {folder} {options}".split())
    assert result.exit_code == 1 and cause in result.stderr


def llama4(folder):
    text = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 512, "intermediate_size_mlp": 512}
    transformers.Llama4Config(text_config=text | {"num_attention_heads": 4, "num_key_value_heads": 4}).save_pretrained(
        folder
    )
    return folder


def test_llama_4_gets_only_what_sglang_computes_rightly(tmp_path):
    arguments, manifest = served(llama4(tmp_path), Recipe("int4", "int4"))
    assert sorted(manifest.wide) == [f"self_attn.{name}_proj" for name in "kqv"]
    assert arguments["moe_runner_backend"] == "marlin"
    assert launch_args(tmp_path, FP8, **SPLIT)["moe_runner_backend"] == "triton"
    with pytest.raises(RecipeError, match=r"weights its input.*another format"):
        launch_args(tmp_path, Recipe(moe="int4"), **SPLIT | {"version": "0.5.12"})


def test_a_checkpoint_that_leaves_one_transposed_stack_wide_needs_no_recipe(tmp_path):
    stored = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["layers.0", "mtp"]}
    config = json.loads((llama4(tmp_path) / "config.json").read_text()) | {"quantization_config": stored}
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = Settings.from_server_args(SimpleNamespace(**launch_args(tmp_path, **SPLIT)))
    assert settings.digest == Manifest.resolve(tmp_path, Recipe("fp8", "fp8", ["layers.0"])).digest
