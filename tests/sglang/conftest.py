"""These tests need real SGLang. `make test-sglang` installs each version in its own environment and runs them."""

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
