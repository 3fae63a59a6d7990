"""What `qrefit serve --engine vllm` refuses before vLLM loads anything."""

import json

import pytest

from qrefit import Recipe, RecipeError
from qrefit.engines._vllm.launch import engine_args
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
        ("load_format", "dummy"),
        ("data_parallel_size", 2),
        ("enable_sleep_mode", True),
        ("speculative_config", {"method": "mtp"}),
        ("spec_method", "ngram"),
        ("kv_offloading_size", 1),
        ("worker_extension_cls", "theirs.Extension"),
        ("dtype", "float32"),
    ],
)
def test_an_argument_that_would_break_a_refit_is_named(folder, name, value):
    with pytest.raises(RecipeError, match=f"--{name.replace('_', '-')}"):
        engine_args(folder, MIXED, {name: value})


def test_a_quantized_checkpoint_is_refused(folder):
    rewrite_config(folder, quantization_config={"quant_method": "fp8"})
    with pytest.raises(RecipeError, match="already quantized"):
        engine_args(folder, MIXED, {})


@pytest.mark.parametrize(("stored", "served"), [("float32", "bfloat16"), ("float16", "float16")])
def test_the_engine_computes_in_the_dtype_that_is_sent(folder, stored, served):
    rewrite_config(folder, dtype=stored)
    assert engine_args(folder, MIXED, {"dtype": "auto", "data_parallel_size": 1})["dtype"] == served


def test_workers_read_the_folder_that_a_link_led_to_and_serve_it_under_the_link_s_name(folder):
    (link := folder / "latest").symlink_to(folder)
    arguments = engine_args(link, MIXED, {})
    assert (arguments["model"], arguments["served_model_name"]) == (str(folder.resolve()), [str(link)])
