import pytest

from tests.sharded.pool import Pool
from tests.sharded.trainers import save_models


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    save_models(root)
    pool = Pool(root)
    yield pool
    pool.close()
