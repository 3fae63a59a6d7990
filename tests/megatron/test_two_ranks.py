"""Starts two Gloo ranks, once. Each runs pytest on `on_each_rank*.py`, since Megatron needs a process to itself."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

import qrefit
from tests.tiny_models import tiny_model

HERE = Path(__file__).parent


def test_two_ranks(tmp_path):
    if not list(importlib.metadata.distributions(name="megatron-core")):
        pytest.skip("needs megatron-core")
    environment = os.environ | {
        "RENDEZVOUS": (tmp_path / "rendezvous").as_uri(),
        "OMP_NUM_THREADS": "1",
        # Megatron compiles its activation functions, which takes longer than all the tests.
        "TORCHDYNAMO_DISABLE": "1",
    }
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", *sorted(HERE.glob("on_each_rank*.py"))]
    logs, ranks = [tmp_path / f"rank{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                own = environment | {"RANK": str(rank)}
                ranks.append(subprocess.Popen(command, env=own, cwd=HERE.parents[1], stdout=file, stderr=file))
        codes = [rank.wait(900) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if codes != [0, 0]:
        pytest.fail("\n".join(log.read_text() for log in logs), pytrace=False)


def test_config_is_refused_for_a_transformers_model():
    model = tiny_model("llama")
    with pytest.raises(qrefit.QrefitError, match="`config` is for Megatron models"):
        qrefit.enable_qat(model, qrefit.Recipe("fp8"), config=model.config)
