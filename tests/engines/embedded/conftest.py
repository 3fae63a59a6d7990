import functools

import pytest

from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder in which transformers saved `tiny_model(family, seed)`."""

    @functools.cache
    def save(family, seed=0, **overrides):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family, seed, **overrides).save_pretrained(folder)
        return folder

    return save
