"""vLLM on a Hopper GPU, with its real kernels, CUDA graphs and allocator."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import requests
import torch
import xxhash

import qrefit
from qrefit.engines.vllm import launch_args
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.gpu

CASES = {
    "default": [],
    "round_up": ["--scale-rule=round_up"],
    "deep_gemm_experts": ["--moe-backend=deep_gemm"],
}
SIZES = {"hidden_size": 512, "head_dim": 128, "vocab_size": 1024, "num_experts": 8}
FLAGS = [
    *("--engine=vllm", "--linear=fp8", "--moe=fp8", "--skip-tokenizer-init", "--attention-backend=TRITON_ATTN"),
    *("--max-model-len=256", "--max-num-seqs=4", "--max-num-batched-tokens=256"),
    *("--kv-cache-memory-bytes=20000000", "--gpu-memory-utilization=0.05"),
    *("--kernel-config", json.dumps({"enable_jit_warmup": False})),
    *("--compilation-config", json.dumps({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"})),
]


@pytest.fixture(autouse=True)
def no_forks(monkeypatch):
    """Once this process has asked whether there is a GPU, its forks cannot use one."""
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")


@pytest.fixture(params=CASES)
def server(request, tmp_path):
    """Its URL and its log. Most of a start is spent on the CPU, so `pytest -n 3` saves time."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("other GPUs' kernels rearrange the scales that these tests compare")
    tiny_model("qwen3_moe", 0, **SIZES).save_pretrained(tmp_path / "model")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", tmp_path / f"{request.param}.log"
    command = [sys.executable, "-c", "from qrefit._cli import main; main()", "serve", tmp_path / "model"]
    with log.open("w") as file:
        command += [*FLAGS, *CASES[request.param], f"--port={port}"]
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        wait_until_healthy(process, url, log)
        yield url, log
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until_healthy(process, url, log):
    deadline = time.monotonic() + 600
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(requests.RequestException):
            requests.get(f"{url}/health", timeout=5).raise_for_status()
            return
        time.sleep(0.2)
    raise AssertionError(f"The server did not start:\n{log.read_text()[-6000:]}")


def digest(tensor):
    return xxhash.xxh3_64_hexdigest(tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes())


def test_vllm_computes_with_the_trainer_s_fp8_weights(server):
    old, model = (tiny_model("qwen3_moe", seed, **SIZES).cuda() for seed in range(2))
    url, log = server
    with qrefit.connect(url) as link:
        print(link.sync(model))
        live = {name: content for name, (_, content) in link._census()[0].items()}
        for layer in model.model.layers:
            attention, experts = layer.self_attn, layer.mlp.experts
            qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
            for weight in (qkv, attention.o_proj.weight, experts.gate_up_proj, experts.down_proj):
                ours = qrefit.quantize(weight, "fp8", scale_rule=link.recipe.scale_rule)
                assert {digest(ours.data), digest(ours.scale)} <= set(live.values()), list(weight.shape)
        assert link.verify(model) == []
        print(link.recipe, "holds qrefit's own bytes.")
        print("Without QAT:", link.check(model))
        qrefit.enable_qat(model, link.recipe)
        print("With QAT:", link.check(model))
        with pytest.raises(qrefit.QrefitError):
            link.check(old)
    assert "DeepGemmFp8BlockScaledMMKernel" in log.read_text()


KERNELS = ["--attention-backend=TRITON_ATTN", "--kernel-config", json.dumps({"enable_jit_warmup": False})]
SELFTESTS = {
    "fp8": ["--linear=fp8", "--moe=fp8"],
    "mixed": ["--linear=mxfp8", "--moe=mxfp4"],
    "nvfp4": ["--linear=nvfp4", "--moe=nvfp4"],
    "compiled": ["--linear=fp8", "--moe=fp8", "--compilation-config", json.dumps({"mode": 3})],
    "two_ranks": ["--linear=fp8", "--moe=fp8", "--tensor-parallel-size=2", "--disable-custom-all-reduce"],
    "two_stages": ["--linear=fp8", "--moe=fp8", "--pipeline-parallel-size=2"],
}


@pytest.mark.parametrize("case", SELFTESTS)
def test_the_selftest_passes(case, tmp_path):
    """Its checks use `link.recipe`, so they also show whether that is right about activations."""
    command = [sys.executable, "-c", "from qrefit._cli import main; main()", "selftest", "--engine=vllm"]
    environment = os.environ | {"VLLM_PP_TRANSPORT": "nccl"}  # The default one is for two GPUs with NVLink.
    command += [*SELFTESTS[case], *KERNELS, "--distributed-executor-backend=mp", "--logs", tmp_path]
    assert subprocess.run(command, env=environment, check=False).returncode == 0


CONTRACTS = {
    "graphs": (qrefit.Recipe("mxfp8", "mxfp4"), {}),
    "compiled": (qrefit.Recipe("fp8", "fp8"), {"compilation_config": {"mode": 3}}),
    "two_ranks": (qrefit.Recipe("fp8", "fp8"), {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}),
}
SMALL = {"skip_tokenizer_init": True, "max_model_len": 256, "max_num_seqs": 4, "gpu_memory_utilization": 0.05}
SMALL |= {"attention_backend": "TRITON_ATTN", "kernel_config": {"enable_jit_warmup": False}}
SMALL |= {"kv_cache_memory_bytes": 20_000_000, "disable_custom_all_reduce": True}
SMALL |= {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}


@pytest.mark.parametrize("case", CONTRACTS)
def test_the_contract(case, tmp_path):
    from tests.vllm import llm_contract

    folders, (recipe, flags) = [tmp_path / name for name in "ab"], CONTRACTS[case]
    for seed, folder in enumerate(folders):
        tiny_model("qwen3_moe", seed, **SIZES, moe_intermediate_size=256).save_pretrained(folder)
    llm_contract.check_all(folders, recipe, SMALL | flags)


def test_a_sync_follows_a_deep_sleep_while_the_cache_is_still_unmapped(tmp_path):
    import vllm

    old, model = (tiny_model("qwen3_moe", seed, **SIZES).cuda() for seed in range(2))
    old.save_pretrained(tmp_path)
    small = SMALL | {"enable_sleep_mode": True, "load_format": "dummy"}
    llm = vllm.LLM(**launch_args(tmp_path, qrefit.Recipe("fp8", "fp8"), **small))
    with qrefit.connect(llm) as link:
        link.sync(old)
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        link.sync(model)
        llm.wake_up(["kv_cache"])
        assert link.verify(model) == []
        link.check(model)
