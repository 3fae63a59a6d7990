"""Every language model that both transformers and SGLang 1.0.1 know, shrunken.

Those that SGLang's CPU engine can run are compared with transformers. The others go through its real loader in FP8.
"""

import warnings

import pytest
import torch
from safetensors.torch import load_file

import qrefit
from qrefit._selftest.model import random_model, write_model
from qrefit.engines.sglang import launch_args
from tests.sglang import all_models, in_process, test_loaders
from tests.sglang.harness import OLD, TEXT_ONLY, cpu_flags
from tests.sglang.test_loaders import HOPPER, dequantized

pytestmark = pytest.mark.skipif(OLD, reason="the tables are for SGLang 1.0.1")

RUNNING = [
    *("apertus", "arcee", "cohere", "cohere2", "ernie4_5_moe", "gemma", "gemma2", "glm4", "gpt2", "gpt_bigcode"),
    *("granite", "granitemoeshared", "mellum", "ministral3", "mistral", "olmo", "olmo2", "olmoe", "opt", "persimmon"),
    *("qwen2", "qwen3", "stablelm", "starcoder2"),
]
WITH_A_BIASED_HEAD = ["gptj", "phi"]
# In FP8, with words of the error.
REFUSED = {
    "afmoe": "expert_bias shares its storage",
    "deepseek_v4": r"drops model.layers.0.attn.norm.weight, and nothing fills its .*kv_norm",
    "falcon_h1": "rejects model.layers.0.mamba.in_proj",
    "gpt_bigcode": "leaves out scales in transformer.h.0.attn.c_attn",
    "gpt_oss": "only with the experts of every layer in MXFP4",
    "granitemoehybrid": "rejects model.layers.0.block_sparse_moe.experts",
    "hy_v4": "rejects model.layers.0.self_attn.indexer.wk",
    "laguna": "cannot take one layer at a time",
    "llama4_text": "its loader expects that layer under other names",
    "minicpm3": "cannot take one layer at a time",
    "olmo": "unquantized, where the recipe asks for fp8",
    "stablelm": "rejects model.layers.0.self_attn.o_proj",
}
# `all_models` cannot shrink their configurations into one that SGLang builds, or SGLang needs a GPU to build them.
NOT_BUILT = {
    *("cohere2_moe", "dbrx", "exaone4", "exaone_moe", "falcon_mamba", "gemma3", "gemma3n", "gemma3n_text", "gemma4"),
    *("gemma4_assistant", "gemma4_text", "gemma4_unified", "gemma4_unified_assistant", "hy_v3", "kimi_linear"),
    *("llama4", "longcat_flash", "mamba", "mamba2", "mimo_v2_flash", "mllama", "qwen3_5", "qwen3_5_moe"),
    *("qwen3_5_moe_text", "qwen3_5_text", "zaya"),
}


def check_after_a_sync(kind, folder):
    import sglang

    in_process.fork_engines()
    all_models.register(kind)
    write_model(config := all_models.published_config(kind), folder, 0)
    engine = sglang.Engine(**launch_args(folder, **cpu_flags(disable_hybrid_swa_memory=True, **TEXT_ONLY)))
    try:
        with qrefit.connect(engine) as link:
            link.sync(model := random_model(config, 1))
            return link.check(model)
    finally:
        engine.shutdown()


@pytest.mark.parametrize("kind", RUNNING)
def test_the_engine_computes_the_model_of_transformers(kind, run, tmp_path):
    report = run(check_after_a_sync, kind, tmp_path)
    assert report.distance < report.bound


@pytest.mark.parametrize("kind", WITH_A_BIASED_HEAD)
def test_the_bias_that_sglang_leaves_out_of_a_head_is_warned_of_and_seen(kind, run, tmp_path):
    with pytest.raises(qrefit.QrefitError, match="does not compute this model"):
        run(check_after_a_sync, kind, tmp_path)
    with pytest.warns(UserWarning, match="lm_head.bias"):
        launch_args(tmp_path, device="cpu")


def stray_matrices(model, folder):
    """The engine's matrices with a row that no matrix of the checkpoint has. Loaders fuse and reorder rows."""
    stored = [tensor for tensor in load_file(folder / "model.safetensors").values() if tensor.ndim in (2, 3)]
    rounded = (qrefit.quantize(tensor, "fp8").dequantize(torch.float32).flatten(0, -2) for tensor in stored)
    rows = {row.tobytes() for matrix in rounded for row in matrix.numpy()}
    found = {name: matrix.reshape(-1, matrix.shape[-1]) for name, matrix in dequantized(model).items()}
    return [name for name, matrix in found.items() if any(row.tobytes() not in rows for row in matrix)]


def faults_after_a_load_and_a_sync(kind, folder):
    warnings.simplefilter("ignore")
    a, b = folder / "a", folder / "b"
    for seed, each in enumerate((a, b)):
        write_model(all_models.published_config(kind), each, seed)
    all_models.register(kind)
    arguments = launch_args(a, qrefit.Recipe("fp8", "fp8"), capability=HOPPER, disable_shared_experts_fusion=True)
    runner, engine = in_process.load_engine(arguments, HOPPER)
    wrong, weights = stray_matrices(runner.model, a), load_file(b / "model.safetensors")
    with qrefit.connect(engine) as link:
        link.sync(weights)
        return wrong + stray_matrices(runner.model, b) + link.verify(weights)


def _loaded():
    """A model that other tests load in every run is a sweep here."""
    elsewhere = {*RUNNING, *WITH_A_BIASED_HEAD, *test_loaders.FAMILIES, "gemma3_text", "gpt-sw3", "granitemoe"}
    kinds = [kind for kind in all_models.MODELS if kind not in NOT_BUILT]
    return [pytest.param(kind, marks=pytest.mark.sweep if kind in elsewhere else ()) for kind in kinds]


@pytest.mark.parametrize("kind", _loaded())
def test_a_model_in_fp8_is_loaded_rightly_or_refused_by_name(kind, run, tmp_path):
    if kind in REFUSED:
        with pytest.raises(qrefit.QrefitError, match=REFUSED[kind]):
            run(faults_after_a_load_and_a_sync, kind, tmp_path)
    else:
        assert run(faults_after_a_load_and_a_sync, kind, tmp_path) == []
