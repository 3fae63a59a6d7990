"""vLLM's own settings: those that qrefit changes so that the numbers stay, and those that it refuses."""

import shutil

import pytest

from qrefit import Recipe, RecipeError
from tests.vllm.forks import run

HOPPER, BLACKWELL = 9, 10
# A GPU would take CUTLASS where it has no DeepGEMM. Here the next in line is Marlin, whose repacking is compiled.
NO_MARLIN = {"VLLM_DISABLED_KERNELS": "MarlinFP8ScaledMMLinearKernel"}
DEEP_GEMM = "DeepGemmFp8BlockScaledMMKernel"


@pytest.mark.parametrize(
    ("major", "rule", "on_deep_gemm"), [(HOPPER, None, True), (BLACKWELL, None, False), (BLACKWELL, "round_up", True)]
)
def test_block_fp8_is_not_requantized(checkpoints, major, rule, on_deep_gemm):
    recipe = Recipe("fp8", "fp8", scale_rule=rule)
    kernels, served, exact = run("in_process.fp8_after_a_sync", checkpoints("qwen3_moe"), recipe, major, NO_MARLIN)
    assert exact and (DEEP_GEMM in kernels) == on_deep_gemm and served == recipe


@pytest.mark.parametrize(
    ("linear", "moe", "backend", "expected"),
    [
        (None, "mxfp4", "flashinfer_cutlass", {"FlashInferExperts"}),
        pytest.param("mxfp8", "mxfp4", "auto", {"MarlinMxfp8LinearKernel", "MarlinExperts"}, marks=pytest.mark.sweep),
        pytest.param("mxfp4", "mxfp8", "auto", {"MarlinMxFp4LinearKernel", "MarlinExperts"}, marks=pytest.mark.sweep),
        pytest.param("nvfp4", "nvfp4", "auto", {"MarlinNvFp4LinearKernel", "MarlinExperts"}, marks=pytest.mark.sweep),
    ],
)
def test_the_link_says_that_hopper_s_kernels_leave_activations_alone(checkpoints, linear, moe, backend, expected):
    arguments = checkpoints("qwen3_moe"), Recipe(linear, moe), {"moe_backend": backend}
    kernels, activations, differing, _ = run("in_process.on_hopper", *arguments)
    assert expected <= kernels and activations is False and differing == []


def test_marlin_s_loop_over_a_few_nvfp4_experts_is_replaced(checkpoints):
    kernels, _, differing, slower = run("in_process.on_hopper", checkpoints("qwen3_moe"), Recipe(moe="nvfp4"), {})
    assert "MarlinExperts" in kernels and differing == [] and slower == []


def test_a_variable_that_asks_for_requantization_is_refused(checkpoints):
    arguments = checkpoints("qwen3_moe"), Recipe("fp8", "fp8"), HOPPER, {"VLLM_USE_DEEP_GEMM_E8M0": "1"}
    with pytest.raises(RecipeError, match="VLLM_USE_DEEP_GEMM_E8M0=0, or use scale_rule='round_up'"):
        run("in_process.fp8_after_a_sync", *arguments)


@pytest.mark.parametrize(
    ("arguments", "environment", "named"),
    [
        ({"spec_method": "ngram", "spec_tokens": 2}, {}, "--spec-method"),
        ({"additional_config": {"decode_backend": "latency_specialized"}}, {}, "--monokernel"),
        ({}, {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}, "ROUTING_SIMULATION"),
    ],
)
def test_a_worker_refuses_what_vllm_resolved(checkpoints, arguments, environment, named):
    with pytest.raises(RecipeError, match=named):
        run("in_process.start_past_the_arguments", checkpoints("qwen3_moe")[0], arguments, environment)


def test_a_revision_is_honoured(checkpoints, tmp_path):
    folders, repository = checkpoints("qwen3"), tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, folder in zip(("main", "step-2"), ("a" * 40, "b" * 40), folders, strict=True):
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    assert run("in_process.verify_a_revision", tmp_path, "someone/tiny", "step-2", folders) == [False, True]
