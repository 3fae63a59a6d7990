import functools
import os

import pytest
import torch

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # An engine's own environment may have no Hypothesis, and runs no property tests.
    pass
else:
    settings.register_profile(
        "qrefit", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("qrefit")

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("pretrained") and os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true"):
            item.add_marker(pytest.mark.skip(reason="needs the model hub, and HF_HUB_OFFLINE is set"))


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The checkpoint of `tiny_model(family)`."""
    from tests.tiny_models import tiny_model  # Most tests need no transformers.

    @functools.cache
    def saved(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family).save_pretrained(folder)
        return folder

    return saved
