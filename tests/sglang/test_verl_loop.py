"""verl's own `main_ppo` takes three GRPO steps on real Ray."""

import os

import pytest

from tests.sglang.harness import OLD, cpu_flags

if OLD:
    pytest.skip("0.5.12 generates only in BF16 on a CPU", allow_module_level=True)

from tests.sglang import verl_loop
from tests.sglang.verl_loop import K3, assert_follows

pytestmark = verl_loop.needs_a_namespace

FLAGS = cpu_flags(sleep_on_idle=True, enable_memory_saver=False)
SGLANG = verl_loop.Engine("sglang", "sglang.srt.entrypoints.http_server", FLAGS, {})
MXFP4 = ["rollout.quantization={moe: mxfp4}", "actor.qat.enable=true", "actor.qat.mode=mxfp4"]
LORA = ["model.lora_rank=8", "model.target_modules=[q_proj,k_proj,v_proj,o_proj]", "actor.optim.lr=2e-2"]


def test_two_ranks_send_their_shards_to_two_replicas():
    run = verl_loop.run(SGLANG, *MXFP4, gpus=2)
    assert_follows(run, servers=2)
    assert ["qrefit/check_k3" in each for each in run.metrics] == [True, False, False]


@pytest.mark.sweep
def test_without_qat_the_mismatch_is_beyond_the_bound():
    k3 = [each["rollout_corr/k3_kl"] for each in verl_loop.run(SGLANG, MXFP4[0]).metrics]
    print(k3)
    assert min(k3) > K3


@pytest.mark.sweep
def test_merged_lora_as_deltas():
    run = verl_loop.run(SGLANG, *MXFP4, *LORA, "model.lora.merge=true", "rollout.custom.qrefit.delta=true")
    assert_follows(run)
    assert all(0 < each["qrefit/bytes_sent"] < 2_000_000 for each in run.metrics)  # The model has 2.7 MB.


@pytest.mark.sweep
def test_lora_served_as_an_adapter():
    run = verl_loop.run(SGLANG, *MXFP4, *LORA, "rollout.engine_kwargs.sglang.lora_backend=torch_native")
    print([each["rollout_corr/k3_kl"] for each in run.metrics])
    assert all(each["actor/grad_norm"] > 0 and each["rollout_corr/k3_kl"] < K3 for each in run.metrics)
    assert {(each["version"], *each["differing"]) for each in run.audits} == {(0,)}


@pytest.mark.sweep
def test_trainer_and_rollout_on_separate_workers():
    apart = ["hybrid_engine=false", "rollout.nnodes=1", "rollout.n_gpus_per_node=2"]
    others = ["trainer.v1.trainer_mode=separate_async", "trainer.v1.separate_async.parameter_sync_step=1"]
    apart += ["rollout.checkpoint_engine.backend=qrefit"]
    apart += ["actor.optim.lr=1e-5"]  # Samples come from older weights. At this rate those are still near.
    # Without a hybrid engine, verl 0.9.1 fails in one of its own calls to `logger.info`.
    run = verl_loop.run(SGLANG, *MXFP4, *apart, others=others, environment={"VERL_LOGGING_LEVEL": "WARN"})
    assert_follows(run, servers=2)
    assert "qrefit/check_k3" in run.metrics[0]


@pytest.mark.sweep
def test_attention_data_parallelism():
    parallel = ["rollout.data_parallel_size=2", "rollout.engine_kwargs.sglang.enable_dp_attention=true"]
    parallel += ["rollout.n=4"]  # The groups share a seed, so each one's first answer is the same.
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, sorted(os.sched_getaffinity(0))[:2]))}
    assert_follows(verl_loop.run(SGLANG, *MXFP4, *parallel, gpus=2, environment=cores))


@pytest.mark.sweep
def test_prefill_and_decode_apart():
    apart = ["rollout.disaggregation.enabled=true", "rollout.disaggregation.transfer_backend=nixl"]
    apart += ["rollout.engine_kwargs.sglang.disaggregation_decode_retraction_backup=cpu_tensor"]
    run = verl_loop.run(SGLANG, *MXFP4, *apart, gpus=2, environment={"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"})
    assert_follows(run, servers=2)
    assert "A check cannot run on separate prefill and decode servers" in run.log
