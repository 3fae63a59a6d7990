"""A, B, A through vLLM's real worker, against stock vLLM's cold loads and its own reload code."""

from typing import NamedTuple

import pytest

from qrefit import Recipe, RecipeError
from tests.vllm.forks import run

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
}


def differing(state, reference):
    """vLLM loads INT4's `weight_shape`, and never reads it. No sync sends it."""
    names = (name for name in state | reference if not name.endswith("weight_shape"))
    return sorted(name for name in names if state.get(name) != reference.get(name))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_refits_equal_cold_loads_and_vllms_own_reloads(case, checkpoints, tmp_path):
    folders, backends = checkpoints(case.family), {"linear_backend": case.linear, "moe_backend": case.moe}
    a, b = run("in_process.export", folders, case.recipe, tmp_path)
    kernels, cold_a, reloaded_b = run("in_process.stock", a, backends, "direct", b)
    _, cold_b, reloaded_a = run("in_process.stock", b, backends, "layerwise", a)
    assert set(case.kernels.split()) <= kernels, sorted(k for k in kernels if "Kernel" in k or "Experts" in k)
    assert any("experts" in name for name in differing(cold_a, cold_b))

    states, moved, (against_a, against_b) = run("in_process.refit", folders, case.recipe, backends)
    assert [differing(*pair) for pair in zip(states, (cold_a, cold_b, cold_a), strict=True)] == [[], [], []]
    assert [differing(states[1], reloaded_b), differing(states[2], reloaded_a)] == [[], []]
    assert not moved
    assert against_b and not against_a


def test_the_contract(checkpoints):
    folders = checkpoints("qwen3_moe")
    run("in_process.check_contract", folders, MIXED, [run("in_process.cold_hashes", each, MIXED) for each in folders])


def test_latent_attention_is_refused_since_its_derived_weights_would_go_stale(checkpoints):
    with pytest.raises(RecipeError, match=r"derives tensors from other layers' weights in .*mla_attn"):
        run("in_process.cold_hashes", checkpoints("deepseek_v3")[0], Recipe(), False)
