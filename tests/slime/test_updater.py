"""Starts two Gloo ranks, each of which runs pytest on `on_each_rank.py`. Megatron needs a process to itself."""

import importlib.metadata
import os
import sys
from pathlib import Path

import pytest

from tests.two_ranks import run_on_two_ranks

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
    run_on_two_ranks(command, os.environ | shared, tmp_path, 600)
