"""These tests need real SGLang. `make test-sglang` installs each version in its own environment and runs them."""

import functools
import importlib.metadata
from pathlib import Path

import pytest

# Not find_spec: where tests/ is on the path, this very folder passes for a package named sglang.
if not any(importlib.metadata.distributions(name="sglang")):
    collect_ignore_glob = ["test_*.py"]


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.sglang)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """`checkpoints(family)` gives the folders of two BF16 checkpoints, A and B, of a tiny model."""
    from tests.sglang import tiny_models

    @functools.cache
    def save(family, **options):
        folders = [tmp_path_factory.mktemp(f"{family}-{name}") for name in "ab"]
        for seed, folder in enumerate(folders):
            tiny_models.build(getattr(tiny_models, family), seed, **options).save_pretrained(folder)
        return folders

    return save


@pytest.fixture(scope="module")
def run():
    """`run(function, *args)` calls it in a fresh fork."""
    from tests.sglang import in_process

    with in_process.children() as run:
        yield run
