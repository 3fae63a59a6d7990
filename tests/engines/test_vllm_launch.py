"""What `launch_args` makes of a recipe, and what it refuses before vLLM loads anything."""

import json
import sys

import pytest

import qrefit
from qrefit import Recipe, RecipeError
from qrefit.engines._vllm import register
from qrefit.engines._vllm.settings import Settings
from qrefit.engines.vllm import launch_args
from tests.tiny_models import tiny_model

MIXED = Recipe("mxfp8", "mxfp4")


@pytest.fixture
def folder(tmp_path):
    tiny_model("qwen3_moe", 0).bfloat16().save_pretrained(tmp_path)
    return tmp_path


def rewrite_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quantization", "fp8"),
        ("load_format", "sharded_state"),
        ("data_parallel_rank", 0),
        ("data_parallel_hybrid_lb", True),
        ("api_server_count", 2),
        ("speculative_config", {"method": "mtp"}),
        ("spec_method", "ngram"),
        ("kv_offloading_size", 1),
        ("dtype", "float32"),
    ],
)
def test_an_argument_that_would_break_a_refit_is_named(folder, name, value):
    with pytest.raises(RecipeError, match=f"--{name.replace('_', '-')}"):
        launch_args(folder, MIXED, **{name: value})


def settings(arguments):
    return Settings.from_json(json.loads(json.dumps(arguments))["model_loader_extra_config"])


def test_a_sync_is_left_some_memory_unless_the_user_decides(folder):
    assert launch_args(folder, MIXED)["gpu_memory_utilization"] == 0.9
    assert launch_args(folder, MIXED, gpu_memory_utilization=0.5)["gpu_memory_utilization"] == 0.5
    assert "gpu_memory_utilization" not in launch_args(folder, MIXED, kv_cache_memory_bytes=1 << 20)


def test_a_framework_s_own_arguments_are_kept(folder):
    theirs = {"worker_extension_cls": "theirs.Extension", "enable_sleep_mode": True, "data_parallel_size": 2}
    arguments = launch_args(folder, MIXED, load_format="dummy", quantization=None, hf_overrides={}, **theirs)
    assert theirs.items() <= arguments.items() and settings(arguments).dummy


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ({"quant_method": "awq"}, "none of qrefit's formats, since `quant_method` is 'awq'"),
        ({"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, "scales for its KV cache"),
    ],
)
def test_a_checkpoint_that_no_sync_could_follow_is_refused_unless_the_weights_are_dummies(folder, stored, named):
    rewrite_config(folder, quantization_config=stored)
    with pytest.raises(RecipeError, match=named):
        launch_args(folder, MIXED)
    assert settings(launch_args(folder, MIXED, load_format="dummy")).recipe == MIXED


def test_a_quantized_checkpoint_decides_and_a_recipe_must_agree(folder, tmp_path_factory):
    qrefit.save(str(folder), Recipe("mxfp8", "mxfp4", ["o_proj"]), saved := tmp_path_factory.mktemp("saved") / "model")
    found = settings(launch_args(saved))
    assert found.prequantized
    assert found.digest == settings(launch_args(folder, Recipe("mxfp8", "mxfp4", ["o_proj"]))).digest
    with pytest.raises(RecipeError, match=r"has full precision where mxfp8 is asked for: .*o_proj"):
        launch_args(saved, MIXED)


@pytest.mark.parametrize(("stored", "served"), [("float32", "bfloat16"), ("float16", "float16")])
def test_the_engine_computes_in_the_dtype_that_is_sent(folder, stored, served):
    rewrite_config(folder, dtype=stored)
    assert launch_args(folder, MIXED, dtype="auto")["dtype"] == served


def test_workers_read_the_folder_that_a_link_led_to_and_serve_it_under_the_link_s_name(folder):
    (link := folder / "latest").symlink_to(folder)
    arguments = launch_args(link, MIXED)
    assert (arguments["model"], arguments["served_model_name"]) == (str(folder.resolve()), [str(link)])


def test_the_plugin_lets_a_release_start_that_it_cannot_refit(monkeypatch, caplog):
    monkeypatch.setattr("qrefit.engines._vllm.require_vllm", lambda: "0.8.5")
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer.factory", None)
    register()
    assert "vLLM 0.8.5 lacks something" in caplog.text and "weight_transfer" in caplog.text
