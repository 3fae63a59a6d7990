"""`vllm.LLM` and the async engine as targets, on dummy weights, through sleeps, and with several ranks."""

import shutil

import pytest

import qrefit
from tests.vllm.forks import run
from tests.vllm.servers import IS_OLD

RECIPE = qrefit.Recipe("mxfp8")
STAGES = pytest.mark.skipif(IS_OLD, reason="0.24 passes sampled tokens between stages on CUDA streams")


@pytest.fixture(scope="module")
def folders(checkpoints):
    return checkpoints("qwen3")


@pytest.fixture(scope="module")
def stock(folders, tmp_path_factory):
    saved = run("in_process.export", folders, RECIPE, tmp_path_factory.mktemp("saved"))
    generated = [run("in_process.stock_generation", each, [5], 1) for each in saved]
    assert generated[0] != generated[1]
    return generated


@pytest.fixture
def bare(folders, tmp_path):
    shutil.copy(folders[0] / "config.json", tmp_path)
    return tmp_path


@pytest.mark.parametrize("in_process", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_an_llm_starts_on_dummy_weights_and_sleeps(folders, stock, bare, in_process):
    run("as_targets.dummy_weights_and_sleep", folders, stock, bare, in_process)


def test_frozen_tensors_outlast_a_sleep(folders, stock):
    run("as_targets.frozen_tensors_outlast_a_sleep", folders, stock)


@pytest.mark.sweep
def test_an_llm_keeps_the_contract(folders):
    run("as_targets.the_contract", folders, [run("in_process.cold_hashes", each, RECIPE, False) for each in folders])


@pytest.mark.sweep
def test_an_llm_of_two_ranks_keeps_the_contract(folders):
    run("as_targets.contract_with_two_ranks", folders)


@pytest.mark.sweep
def test_an_engine_can_be_dropped_and_a_stock_one_is_left_alone(folders):
    with pytest.raises(qrefit.SyncError, match="This LLM was not launched for qrefit"):
        run("as_targets.beside_a_stock_engine", folders[0])


def test_the_async_engine_in_a_framework_s_own_app(folders, stock, bare):
    arguments = {"load_format": "dummy", "worker_extension_cls": "tests.vllm.as_targets.Extension"}
    run("as_targets.with_async_engine", "a_framework_s_steps", bare, arguments, folders, stock)


@pytest.mark.sweep
def test_an_llm_under_an_external_launcher(folders, stock):
    run("as_targets.under_an_external_launcher", folders, stock)


def test_a_release_that_lacks_a_method_is_refused_by_name(folders):
    with pytest.raises(qrefit.QrefitError, match=r"vLLM \S+ lacks something .*LLMEngine.*reset_encoder_cache"):
        run("as_targets.without_a_method", folders[0], "reset_encoder_cache")


def test_replicas_on_other_hosts_are_refused(folders):
    arguments = {"data_parallel_size": 2, "data_parallel_size_local": 1}
    with pytest.raises(qrefit.RecipeError, match="--data-parallel-size across hosts"):
        run("as_targets.with_async_engine", "several_ranks", folders[0], arguments)


@pytest.mark.parametrize(("replicas", "stages"), [(2, 1), pytest.param(1, 2, marks=STAGES)])
def test_each_replica_and_stage_is_refitted(folders, stock, replicas, stages):
    arguments = {"data_parallel_size": replicas, "pipeline_parallel_size": stages}
    run("as_targets.with_async_engine", "several_ranks", folders[0], arguments, folders, stock, replicas, 2)
