import functools

import pytest

from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The checkpoint of `tiny_model(family)`."""

    @functools.cache
    def saved(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family).save_pretrained(folder)
        return folder

    return saved
