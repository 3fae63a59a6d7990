"""The two ranks of a real SGLang model need little more than they hold, and that is enough to refit them."""

import concurrent.futures
import faulthandler
import os
from unittest import mock

import pytest
import torch
import transformers

from qrefit import Recipe
from qrefit._plan.boxes import Parcel, cut, lay_out, members_box, run_parts
from qrefit._receiver import probe_parts
from tests.sglang import gpu_claims, in_process, tiny_models
from tests.sglang.harness import OLD, cpu_flags
from tests.sglang.test_layouts import BLACKWELL, CUTLASS, HOPPER, TRTLLM, Case, engine_arguments

pytestmark = [
    pytest.mark.skipif(OLD, reason="only the new release can be told its rank without a scheduler"),
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each rank is bound to a core of its own"),
]


def _qwen3_moe():
    """With heads and whole FP8 blocks for both ranks. On a CPU, SGLang would otherwise give one of them padding."""
    config = tiny_models.qwen3_moe().config
    config.update({"num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": 256})
    return transformers.Qwen3MoeForCausalLM(config)


FAMILIES = {"qwen3_moe": _qwen3_moe, "one_kv_head": tiny_models.qwen3_moe, "deepseek_v3": tiny_models.deepseek_v3}


def _receiver(arguments, capability, rank, store):
    from sglang.benchmark import model_batch as bench
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import PortArgs, ServerArgs

    from qrefit.engines.sglang._plugin.worker import worker_of

    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{store}"
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    load_plugins()
    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        server_args = ServerArgs(**cpu_flags(**arguments))
        server_args.resolve_once()
    bench.publish(server_args, role="scheduler", ranks=bench.SpawnRanks(world_rank=rank, gpu_id=rank))
    bench.initialize_bf16_gemm_config()
    if capability:
        gpu_claims.claim(capability)
    bench.initialize_moe_config()
    bench.initialize_fp8_gemm_config()
    bench.initialize_fp4_gemm_config()
    runner = in_process._until_loaded(bench, "alloc_memory_pool", server_args, PortArgs.init_new(server_args))
    return worker_of(runner.model).receiver


def _refit_from_the_share(arguments, capability, rank, store):
    """The bytes that a rank needs, those that its loader fills, and what differs from a cold load afterwards."""
    faulthandler.dump_traceback_later(25, exit=True)  # If the other rank has failed, this one waits for it.
    receiver = _receiver(arguments, capability, rank, store)
    receiver.learn()
    entries, share = receiver.manifest.entries, receiver.share()
    runs, size = lay_out(entries, [(index, members_box(e, 0, e.count)) for index, e in enumerate(entries)])
    whole = Parcel(runs, torch.zeros(size, dtype=torch.uint8))
    for run in runs:
        for name, part in probe_parts(entries[run.entry], receiver.device).items():
            run_parts(entries[run.entry], run, whole.data)[name].copy_(part[0] if name == "input_scale" else part)
    for verify, parcel in ((False, cut(entries, whole, share)), (True, whole)):
        receiver.begin(verify=verify)
        needed = receiver.receive([parcel])
        differing = receiver.vote()
        receiver.end()
    held = {layer.site.seeds[index] for layer in receiver._layers.values() for index in layer.plan.written}
    return needed, sum(seed.nbytes for seed in held), differing


def _case(family, recipe, ep_size=1, capability=None, moe="auto", marks=pytest.mark.sweep):
    name = f"{family}-{recipe.linear}-{recipe.moe}-ep{ep_size}-{moe}"
    return pytest.param(family, recipe, ep_size, capability, moe, id=name, marks=marks)


@pytest.mark.parametrize(
    ("family", "recipe", "ep_size", "capability", "moe"),
    [
        _case("qwen3_moe", Recipe(moe="mxfp4"), marks=()),
        _case("deepseek_v3", Recipe(moe="mxfp4"), 2, marks=()),
        _case("qwen3_moe", Recipe(moe="mxfp4"), 2),
        _case("deepseek_v3", Recipe()),
        _case("qwen3_moe", Recipe("fp8", "fp8"), 1, HOPPER),
        _case("qwen3_moe", Recipe("mxfp8", "mxfp8"), 1, HOPPER, marks=()),  # Its scales are widened to float32.
        _case("one_kv_head", Recipe()),
        _case("qwen3_moe", Recipe("mxfp8", "mxfp8"), 2, BLACKWELL, TRTLLM),
        _case("qwen3_moe", Recipe("nvfp4", "nvfp4"), 1, BLACKWELL, CUTLASS),
        _case("qwen3_moe", Recipe("nvfp4", "nvfp4"), 2, BLACKWELL, CUTLASS, marks=()),
        _case("deepseek_v3", Recipe(moe="nvfp4"), 1, BLACKWELL, TRTLLM),
    ],
)
def test_two_ranks_need_about_what_they_hold(tmp_path, family, recipe, ep_size, capability, moe):
    tiny_models.build(FAMILIES[family], 0).save_pretrained(tmp_path / "model")
    arguments = engine_arguments(tmp_path / "model", Case(family, recipe, capability, "", moe=moe))
    arguments |= {"tp_size": 2, "ep_size": ep_size}
    with concurrent.futures.ProcessPoolExecutor(2, mp_context=in_process.forks()) as pool:
        ranks = [
            pool.submit(_refit_from_the_share, arguments, capability, rank, tmp_path / "store") for rank in range(2)
        ]
        needed, held, differing = zip(*(rank.result() for rank in concurrent.futures.as_completed(ranks)), strict=True)
    assert differing == ([], [])
    assert sum(needed) <= 1.15 * sum(held)
