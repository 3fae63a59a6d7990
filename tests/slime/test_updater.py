"""Starts two Gloo ranks, each of which runs pytest on `on_each_rank.py`. Megatron needs a process to itself."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_two_ranks(tmp_path):
    if not any(importlib.metadata.distributions(name="megatron-core")):
        pytest.skip("needs megatron-core")
    shared = {"RENDEZVOUS": (tmp_path / "rendezvous").as_uri(), "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "--tb=short",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
        HERE / "on_each_rank.py",
    ]
    logs, ranks = [tmp_path / f"rank{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                environment = os.environ | shared | {"RANK": str(rank)}
                ranks.append(subprocess.Popen(command, env=environment, cwd=HERE.parents[1], stdout=file, stderr=file))
        codes = [rank.wait(600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if codes != [0, 0]:
        pytest.fail("\n".join(log.read_text() for log in logs), pytrace=False)
