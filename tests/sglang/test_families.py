"""The main families compute what transformers does on SGLang's CPU engine, and the check sees faults planted in them.

Its attention has no kernels for linear or latent attention. `python -m tests.gpu_families` runs those on a GPU.
"""

import functools

import pytest

from tests import gpu_families
from tests.sglang import in_process
from tests.sglang.harness import OLD

FAMILIES = ["llama", "phi3", "gemma3", "qwen3_moe", "glm4_moe", "mixtral", "granite_moe"]
IN_MXFP4 = () if OLD else ("qwen3_moe", "glm4_moe", "mixtral")


def follow(family, format, folder):
    in_process.fork_engines()
    running = functools.partial(gpu_families.on_sglang, 1, device="cpu")
    return gpu_families.follow(gpu_families.config_of(family), format, folder, running, "cpu")


def _case(family):
    """On 0.5.12 every run has the two that qrefit mends there."""
    return pytest.param(family, marks=pytest.mark.sweep if OLD and family not in ("llama", "glm4_moe") else ())


@pytest.mark.parametrize("family", [_case(family) for family in FAMILIES])
def test_the_engine_computes_the_model_of_transformers(family, tmp_path):
    with in_process.children() as run:
        report, missed = run(follow, family, "mxfp4" if family in IN_MXFP4 else "bf16", tmp_path)
    assert report.distance < report.bound
    assert missed == []
