"""A, B, A through vLLM's real worker, against stock vLLM's cold loads and its own reload code."""

from typing import NamedTuple

import pytest

from qrefit import Recipe, RecipeError
from tests.vllm.forks import run
from tests.vllm.servers import IS_OLD

MIXED = Recipe("mxfp8", "mxfp4")


class Case(NamedTuple):
    recipe: Recipe
    kernels: str  # Class names that prove which layouts were built.
    linear: str = "auto"
    moe: str = "auto"
    family: str = "qwen3_moe"


CASES = {
    "mixed-default": Case(MIXED, "FlashInferCutedslMxfp8LinearKernel TrtLlmMxfp4Mxfp8ExpertsModular"),
    "mixed-cutlass": Case(
        MIXED, "FlashInferCutlassMxfp8LinearKernel FlashInferExperts", "flashinfer_cutlass", "flashinfer_cutlass"
    ),
    "mixed-mixtral": Case(
        MIXED, "FlashInferTrtllmMxfp8LinearKernel TrtLlmMxfp4ExpertsMonolithic", "flashinfer_trtllm", family="mixtral"
    ),
    "mixed-w4a4": Case(Recipe("mxfp8", "mxfp4", activations=False), "CutlassExpertsMxfp4"),
    "mxfp8": Case(Recipe("mxfp8", "mxfp8"), "TrtLlmFp8ExpertsModular"),
    "nvfp4": Case(Recipe("nvfp4", "nvfp4"), "FlashInferCuteDslNvFp4LinearKernel TrtLlmNvFp4ExpertsModular"),
    "int4": Case(Recipe("int4", "int4"), "MarlinLinearKernel MarlinExperts"),
    "fp8": Case(Recipe("fp8", "fp8"), "TritonExperts", "triton", "triton"),
    "bf16": Case(Recipe(), "TritonExperts", moe="triton"),
    # vLLM takes `kv_b_proj` apart: as views, by dequantizing it, and by running its kernel on an identity matrix.
    "latent-bf16": Case(Recipe(), "TritonExperts", moe="triton", family="deepseek_v3"),
    "latent-fp8": Case(Recipe("fp8", "fp8"), "TritonExperts", "triton", "triton", "deepseek_v3"),
    "latent-mxfp8": Case(Recipe("mxfp8"), "EmulationMxfp8LinearKernel", "emulation", "triton", "deepseek_v3"),
}


def differing(state, reference):
    """vLLM loads INT4's `weight_shape`, and never reads it. No sync sends it. A workspace starts uninitialized."""
    names = (name for name in state | reference if not name.endswith(("weight_shape", "_workspace_buffer")))
    return sorted(name for name in names if state.get(name) != reference.get(name))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_refits_equal_cold_loads_and_vllms_own_reloads(case, checkpoints, tmp_path):
    folders, backends = checkpoints(case.family), {"linear_backend": case.linear, "moe_backend": case.moe}
    a, b = run("in_process.export", folders, case.recipe, tmp_path)
    kernels, cold_a, reloaded_b = run("in_process.stock", a, backends, "direct", b)
    _, cold_b, reloaded_a = run("in_process.stock", b, backends, "layerwise", a)
    assert set(case.kernels.split()) <= kernels, sorted(k for k in kernels if "Kernel" in k or "Experts" in k)
    assert any("experts" in name for name in differing(cold_a, cold_b))
    assert any("W_UV" in name for name in differing(cold_a, cold_b)) == (case.family == "deepseek_v3")

    states, moved, (against_a, against_b) = run("in_process.refit", folders, case.recipe, backends)
    assert [differing(*pair) for pair in zip(states, (cold_a, cold_b, cold_a), strict=True)] == [[], [], []]
    assert [differing(states[1], reloaded_b), differing(states[2], reloaded_a)] == [[], []]
    assert not moved
    assert against_b and not against_a


@pytest.mark.skipif(not IS_OLD, reason="the test above covers it, with reload modes that 0.24 does not have")
@pytest.mark.parametrize("name", ["mixed-default", "nvfp4", "fp8", "latent-bf16", "latent-fp8"])
def test_refits_equal_cold_loads(name, checkpoints, tmp_path):
    case = CASES[name]
    folders, backends = checkpoints(case.family), {"linear_backend": case.linear, "moe_backend": case.moe}
    saved = run("in_process.export", folders, case.recipe, tmp_path)
    cold_a, cold_b = (run("in_process.stock", each, backends)[1] for each in saved)
    states, moved, (against_a, against_b) = run("in_process.refit", folders, case.recipe, backends)
    assert [differing(*pair) for pair in zip(states, (cold_a, cold_b, cold_a), strict=True)] == [[], [], []]
    assert against_b and not against_a and not moved


def test_the_contract(checkpoints):
    folders = checkpoints("qwen3_moe")
    run("in_process.check_contract", folders, MIXED, [run("in_process.cold_hashes", each, MIXED) for each in folders])


def test_other_tensors_that_derive_from_weights_are_refused_since_they_would_go_stale(checkpoints):
    with pytest.raises(RecipeError, match=r"derives tensors from other layers' weights in model.layers.0.attn.attn"):
        run("in_process.cold_hashes", checkpoints("gpt_oss")[0], Recipe(), False)


@pytest.mark.parametrize(
    ("recipe", "dialect"),
    [
        pytest.param(MIXED, "compressed-tensors", marks=pytest.mark.sweep),
        (Recipe("nvfp4", "nvfp4"), "modelopt"),
        pytest.param(Recipe("int4", "int4"), "compressed-tensors", marks=pytest.mark.sweep),
        pytest.param(Recipe("fp8", "fp8", scale_rule="round_up"), "native", marks=pytest.mark.sweep),
    ],
    ids=["mixed", "nvfp4", "int4", "fp8"],
)
def test_a_quantized_checkpoint_loads_as_its_source_does_and_is_refitted(checkpoints, tmp_path, recipe, dialect):
    folders = checkpoints("qwen3_moe")
    backends = dict.fromkeys(("linear_backend", "moe_backend"), "triton") if recipe.moe == "fp8" else {}
    [saved] = run("in_process.export", folders[:1], recipe, tmp_path, dialect)
    expected, *_ = run("in_process.refit", folders, recipe, backends)
    stated = recipe if recipe.scale_rule else None  # No configuration holds a scale rule.
    states, moved, _ = run("in_process.refit", folders, stated, backends, saved)
    assert [differing(*pair) for pair in zip(states, expected, strict=True)] == [[], [], []] and not moved


@pytest.mark.sweep
def test_an_fp8_checkpoint_is_a_source_for_other_formats_but_not_for_another_rule(checkpoints, tmp_path):
    folders = checkpoints("qwen3_moe")
    [saved] = run("in_process.export", folders[:1], Recipe("fp8", "fp8"), tmp_path)
    expected, *_ = run("in_process.refit", folders, MIXED, {})
    states, *_ = run("in_process.refit", folders, MIXED, {}, saved)
    assert differing(states[0], expected[0]) and not differing(states[1], expected[1])
    backends = dict.fromkeys(("linear_backend", "moe_backend"), "triton")
    with pytest.raises(RecipeError, match="not powers of two"):
        run("in_process.refit", folders, Recipe("fp8", "fp8", scale_rule="round_up"), backends, saved)
