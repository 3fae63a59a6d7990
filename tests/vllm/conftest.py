"""These tests need real vLLM. `make test-vllm` installs it in an environment of its own and runs them."""

import functools
import importlib.metadata

import pytest

# Not find_spec: where tests/ is on the path, this very folder passes for a package named vllm.
if not any(importlib.metadata.distributions(name="vllm")):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """`checkpoints(family)` gives the folders of two unquantized checkpoints, A and B, of a tiny model."""
    from tests.vllm import forks

    @functools.cache
    def save(family):
        folders = [tmp_path_factory.mktemp(f"{family}-{name}") for name in "ab"]
        forks.run("tiny_models.save", family, folders)
        return folders

    return save
