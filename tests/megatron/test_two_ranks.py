"""Starts two Gloo ranks, once. Each runs pytest on `on_each_rank*.py`, since Megatron needs a process to itself."""

import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import qrefit
from tests.ports import free_port
from tests.tiny_models import tiny_model
from tests.two_ranks import run_on_two_ranks

HERE = Path(__file__).parent
SGLANG = HERE.parents[1] / ".venv-sglang-1.0.1" / "bin"
FLAGS = """--tp-size=2 --device=cpu --attention-backend=torch_native --disable-overlap-schedule --skip-server-warmup
--skip-tokenizer-init --disable-multimodal --max-total-tokens=2048 --max-running-requests=4 --disable-radix-cache
--disable-decode-cuda-graph --disable-prefill-cuda-graph --sleep-on-idle"""


def run_on_each_rank(arguments, tmp_path, **variables):
    if not list(importlib.metadata.distributions(name="megatron-core")):
        pytest.skip("needs megatron-core")
    environment = (
        os.environ
        | variables
        | {
            "RENDEZVOUS": (tmp_path / "rendezvous").as_uri(),
            "OMP_NUM_THREADS": "1",
            # Megatron compiles its activation functions, which takes longer than all the tests.
            "TORCHDYNAMO_DISABLE": "1",
        }
    )
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", *arguments]
    run_on_two_ranks(command, environment, tmp_path, 900)


def test_two_ranks(tmp_path):
    run_on_each_rank(sorted(HERE.glob("on_each_rank*.py")), tmp_path)


@pytest.mark.sweep
def test_verls_updates_into_two_ranks_of_sglang(tmp_path):
    """The server is in SGLang's own environment. On a CPU it has no kernels to generate with this family."""
    tiny_model("qwen3_5_moe", 1).save_pretrained(tmp_path / "model")
    port, log = free_port(), tmp_path / "server.log"
    command = [SGLANG / "qrefit", "serve", tmp_path / "model", "--moe=mxfp4", "--frozen=model.visual", f"--port={port}"]
    cores = os.environ | {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, sorted(os.sched_getaffinity(0))[:2]))}
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command, *FLAGS.split()], env=cores, stdout=file, stderr=file, start_new_session=True
        )
    try:
        while "ready to roll" not in log.read_text():
            assert server.poll() is None, log.read_text()[-6000:]
            time.sleep(0.2)
        test = f"{HERE}/on_each_rank_verl.py::test_expert_parallel_qwen3_5_into_tensor_parallel_sglang"
        run_on_each_rank([test], tmp_path, SGLANG_URL=f"http://127.0.0.1:{port}")
        with qrefit.connect(f"http://127.0.0.1:{port}") as link:
            assert (link.version, len(link.status()[0].ranks)) == (2, 2)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_config_is_refused_for_a_transformers_model():
    model = tiny_model("llama")
    with pytest.raises(qrefit.QrefitError, match="`config` is for Megatron models"):
        qrefit.enable_qat(model, qrefit.Recipe("fp8"), config=model.config)
