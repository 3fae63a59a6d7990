"""Starts two Gloo ranks, once. Each runs pytest on `on_each_rank*.py`, since Megatron needs a process to itself."""

import importlib.metadata
import os
import sys
from pathlib import Path

import pytest

import qrefit
from tests.tiny_models import tiny_model
from tests.two_ranks import run_on_two_ranks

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
    run_on_two_ranks(command, environment, tmp_path, 900)


def test_config_is_refused_for_a_transformers_model():
    model = tiny_model("llama")
    with pytest.raises(qrefit.QrefitError, match="`config` is for Megatron models"):
        qrefit.enable_qat(model, qrefit.Recipe("fp8"), config=model.config)
