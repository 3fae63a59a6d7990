"""Runs verl's `main_ppo` on real Ray, in a network namespace that has only loopback."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import pandas
import pytest
import tokenizers
import transformers

from qrefit._selftest.model import CONFIG, write_model
from tests.sglang import verl_job

STEPS = 3
K3 = 2e-3  # With QAT it is a tenth of this, and without it three times as much.
# Ending the first process of a namespace ends all of Ray's.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
needs_a_namespace = pytest.mark.skipif(
    subprocess.run([*ISOLATED, "true"], check=False).returncode != 0, reason="Ray needs a network namespace"
)
WARM = Path(__file__).with_name("warm_python.py")
START = f"""
import fcntl, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
subprocess.run([sys.executable, {str(WARM)!r}, "--listen", sys.argv[2], sys.argv[1]], check=True)
sys.exit(subprocess.call([sys.executable, "-S", {str(WARM)!r}, *sys.argv[2:]]))
"""
RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # The node's address is then loopback.
    "RAY_DEDUP_LOGS": "0",
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_memory_monitor_refresh_ms": "0",
}


class Engine(NamedTuple):
    name: str
    module: str  # The one whose import takes longest.
    flags: dict
    model: dict  # How it differs from the self-test's.


class Run(NamedTuple):
    metrics: list[dict]  # What verl logged for each step.
    audits: list[dict]  # For each update and server: see `verl_cluster`.
    log: str


def compute_score(solution_str, **_):
    """The reward. It differs between the answers to one prompt, so that every step has a gradient."""
    return zlib.crc32(solution_str.encode()) / 2**32


def save_model(folder, changes):
    """Rounding its experts moves its output, and no near tie in a router does."""
    small = {"vocab_size": 256, "hidden_size": 256, "num_experts": 4, "num_experts_per_tok": 4}
    write_model(CONFIG | small | changes, folder, 0)
    special = {"pad_token": "<|pad|>", "eos_token": "<|im_end|>"}
    letters = [*special.values(), *map(chr, range(2, 256))]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    template = (
        "{% for m in messages %}{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **special)
    tokenizer.save_pretrained(folder)


def arguments(engine, folder, gpus, rollout):
    section = [f"rollout.engine_kwargs.{engine.name}.{name}={value}" for name, value in engine.flags.items()]
    section += [f"rollout.name={engine.name}"]
    section += ["model.load_tokenizer=true", "actor.ppo_mini_batch_size=2", "actor.use_torch_compile=false"]
    section += ["actor.optim.lr=1e-3", "rollout.n=2", "rollout.tensor_model_parallel_size=1"]
    section += ["rollout.agent.num_workers=1", "rollout.calculate_log_probs=true"]
    job = {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": folder / "prompts.parquet",
        "data.val_files": folder / "prompts.parquet",
        "data.train_batch_size": 2,
        "data.max_prompt_length": 32,
        "data.max_response_length": 16,
        "data.dataloader_num_workers": 0,
        "reward.num_workers": 1,
        "reward.custom_reward_function.path": __file__,
        "trainer.device": "cpu",
        "trainer.n_gpus_per_node": gpus,
        "trainer.logger": "[file]",
        "trainer.val_before_train": False,
        "trainer.total_training_steps": STEPS,
        "trainer.resume_mode": "disable",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "hydra.run.dir": folder / "hydra",
    }
    # Ray is told of more than there is: its GPUs and CPUs are only counts.
    cluster = {"address": "local", "num_cpus": 32, "num_gpus": 4, "include_dashboard": False}
    cluster |= {"object_store_memory": 100_000_000, "_temp_dir": folder}
    cluster["runtime_env.py_executable"] = f"'{sys.executable} -S {WARM} {folder / 'warm'}'"
    job |= {f"++ray_kwargs.ray_init.{name}": value for name, value in cluster.items()}
    return [*verl_job.settings(folder / "model", *section, *rollout), *(f"{key}={value}" for key, value in job.items())]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(engine, *rollout, gpus=1, others=(), environment=()):
    """`rollout` are overrides under `actor_rollout_ref`, and `others` whole ones."""
    with tempfile.TemporaryDirectory() as scratch:  # Ray's sockets need a short path.
        folder = Path(scratch)
        save_model(folder / "model", engine.model)
        row = {"data_source": "words", "reward_model": {"style": "rule", "ground_truth": ""}}
        prompts = [[{"role": "user", "content": f"Count to {n}."}] for n in range(10, 42)]
        rows = [row | {"prompt": prompt, "extra_info": {"index": n}} for n, prompt in enumerate(prompts)]
        pandas.DataFrame(rows).to_parquet(folder / "prompts.parquet")
        variables = os.environ | RAY | dict(environment)
        variables |= {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
            "VERL_USE_EXTERNAL_MODULES": "tests.sglang.verl_cluster",
            "VERL_ENGINE_DEVICE": "cuda",
            "VERL_FILE_LOGGER_PATH": str(folder / "metrics"),
            "QREFIT_TEST_AUDIT": str(folder / "audits"),
            "HF_HUB_OFFLINE": "1",
            "QREFIT_TEST_FORK": "1",
            "HF_DATASETS_CACHE": str(folder / "datasets"),
            "PYTHONUNBUFFERED": "1",
        }
        trainer = ["-m", "verl.trainer.main_ppo", *arguments(engine, folder, gpus, rollout), *others]
        command, status = [*ISOLATED, sys.executable, "-c", START, engine.module, folder / "warm", *trainer], None
        with (folder / "log").open("w") as log, contextlib.suppress(subprocess.TimeoutExpired):
            status = subprocess.run(command, env=variables, cwd=folder, stdout=log, stderr=log, timeout=800).returncode
        text = (folder / "log").read_text(errors="replace")
        print(text)
        assert status == 0
        return Run([line["data"] for line in lines(folder / "metrics")], lines(folder / "audits"), text)


def assert_follows(run, *, servers=1, gathered=False):
    for metrics in run.metrics:
        print({key: value for key, value in metrics.items() if key.startswith("qrefit/") or "k3" in key})
    assert [each["qrefit/version"] for each in run.metrics] == list(range(1, STEPS + 1))
    assert all(each["qrefit/gathered"] == gathered for each in run.metrics)
    assert all(each["qrefit/sync_seconds"] >= each["qrefit/pause_seconds"] > 0 for each in run.metrics)
    assert all(each["actor/grad_norm"] > 0 and each["rollout_corr/k3_kl"] < K3 for each in run.metrics)
    assert len({each["url"] for each in run.audits}) == servers
    seen = sorted((each["step"], each["version"], each["differing"]) for each in run.audits)
    assert seen == [(step, step, []) for step in range(STEPS + 1) for _ in range(servers)]
