"""Whatever is wrong with a configuration, a recipe or an argument, the error is qrefit's own."""

import copy
import json
import random
from contextlib import suppress

import pytest
from typer.testing import CliRunner

import qrefit
from qrefit import QrefitError, Recipe, RecipeError
from qrefit._cli import app
from qrefit.engines.sglang import launch_args
from tests.tiny_models import tiny_config, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

MISSING = object()
ODD = (MISSING, None, 0, -1, 3, 10**9, 10**30, 2.5, True, "", "x", "128", [], [1], ["x"], [[1]], {}, {"a": [1]})
WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
GROUP = {"targets": ["Linear"], "weights": WEIGHTS, "input_activations": WEIGHTS}
QUANTIZATIONS = (
    None,
    None,
    {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128], "ignored_layers": ["x"]},
    {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]},
    {"quant_method": "compressed-tensors", "config_groups": {"group_0": GROUP}, "ignore": ["lm_head"]},
)
OFTEN_ABSENT = ("text_config", "torch_dtype", "num_labels", "num_nextn_predict_layers", "routed_scaling_factor")
RECIPES = (None, Recipe("fp8", "fp8"), Recipe(moe="nvfp4"))


def places(value):
    """Each container with one of its keys."""
    for key in value if isinstance(value, dict) else range(len(value))[:1]:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def spoiled(generator, settings, absent=()):
    settings = copy.deepcopy(settings)
    container, key = generator.choice([*places(settings), *((settings, key) for key in absent)])
    container[key] = copy.deepcopy(value) if (value := generator.choice(ODD)) is not MISSING else None
    if value is MISSING:
        del container[key]
    return settings


@pytest.mark.parametrize("rounds", [25, pytest.param(1000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "deepseek_v3"])
def test_a_spoiled_configuration_works_or_is_refused(tmp_path, family, rounds):
    generator, original = random.Random(family), json.loads(tiny_config(family).to_json_string())
    for _ in range(rounds):
        if quantization := generator.choice(QUANTIZATIONS):
            config = original | spoiled(generator, {"quantization_config": quantization})
        else:
            config = spoiled(generator, original, OFTEN_ABSENT)
        (tmp_path / "config.json").write_text(json.dumps(config))
        result = CliRunner().invoke(app, ["plan", str(tmp_path), "--linear", "fp8", "--moe", "fp8", "--json"])
        assert isinstance(result.exception, SystemExit | None), config
        with suppress(QrefitError):
            launch_args(tmp_path, generator.choice(RECIPES), capability=(10, 0), version="0.5.12")
        with suppress(QrefitError):
            next(qrefit.export({}, Recipe("fp8"), config=config))


def test_spoiled_recipes_and_arguments_work_or_are_refused(tmp_path):
    generator, model = random.Random(0), tiny_model("qwen3_moe", num_hidden_layers=1)
    model.config.save_pretrained(tmp_path)
    settings = {"linear": "fp8", "moe": "fp8", "ignore": ["o_proj"], "frozen": ["norm"], "scale_rule": "round_up"}
    settings |= {"activations": {"linear": True, "moe": False}}
    arguments = {"tp_size": 2, "ep_size": 2, "moe_dense_tp_size": 1, "dtype": "half", "device": "cuda"}
    arguments |= {"moe_runner_backend": "triton", "moe_a2a_backend": "none", "custom_weight_loader": ["a.b"]}
    arguments |= {"json_model_override_args": {"dtype": "float16"}, "quantization": "fp8", "load_format": "auto"}
    for _ in range(60):
        with suppress(QrefitError):
            recipe = Recipe(**spoiled(generator, settings))
            qrefit.enable_qat(model, recipe, **spoiled(generator, {"weight_only": ["fp8"]}))
        with suppress(QrefitError):
            launch_args(tmp_path, Recipe(**settings), capability=(9, 0), **spoiled(generator, arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text_config": True}, "`text_config` is True, not an object"),
        ({"text_config": {"model_type": []}}, r"`text_config.model_type` is \[\], not text"),
        ({"torch_dtype": {}}, "`torch_dtype` is {}"),
        ({"num_labels": 10**9}, "`num_labels` is 1,000,000,000, and the limit is"),
        ({"vision_config": {"depth": 10**9}}, "`vision_config.depth` is 1,000,000,000"),
        ({"head_dim": 10**9}, r"o_proj.weight would have the shape \[256, 4000000000\]"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": {}}}, "weight_block_size` is {}"),
    ],
)
def test_the_error_names_the_field(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(json.loads(tiny_config("llama").to_json_string()) | change))
    with pytest.raises(RecipeError, match=message):
        launch_args(tmp_path, Recipe("fp8"), capability=(9, 0))


def test_a_count_that_no_rule_knows_cannot_stall_the_build(monkeypatch):
    monkeypatch.setattr("qrefit._manifest.architecture.MAX_MODULES", 100)
    with pytest.raises(RecipeError, match="over 100 modules"):
        qrefit.export({}, Recipe("fp8"), config=tiny_config("llama", num_hidden_layers=4000))
