import pytest
import torch.distributed as dist


@pytest.fixture(scope="session")
def ranks():
    """Joins the other of the two processes that `test_two_ranks.py` starts."""
    from tests.megatron import without_cuda

    with pytest.MonkeyPatch.context() as patch:
        without_cuda.start(patch)
        yield
        dist.barrier()
        dist.destroy_process_group()
