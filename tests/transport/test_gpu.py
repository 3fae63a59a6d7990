"""Buckets between processes on one GPU, and each place for the rollback copy."""

import subprocess
import sys

import pytest
import torch

import qrefit
from tests import refit
from tests.refit import EXPERT, serves

pytestmark = pytest.mark.gpu


def on_gpu(seed):
    return {name: tensor.cuda() for name, tensor in refit.weights(seed).items()}


@pytest.fixture(scope="module")
def url():
    command = [sys.executable, "-m", "tests.http_engine"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


@pytest.mark.parametrize("weights", [on_gpu, refit.weights])
@pytest.mark.parametrize(("transport", "used"), [("auto", "cuda"), ("shm", "shm"), ("bytes", "bytes")])
def test_every_transport_gives_the_same_bytes(url, transport, used, weights):
    torch.cuda.init()
    with qrefit.connect(url, transport=transport, bucket_bytes=200_000) as link:
        before = link._census()
        assert link.sync(weights(1)).transport == used
        assert link._census() != before and link.verify(refit.weights(1)) == []
        link.sync(weights(0))
        assert link._census() == before


@pytest.mark.parametrize("place", ["auto", "gpu", "host", "reserved"])
def test_rollback_restores_and_gives_its_memory_back(place):
    engine, weights = refit.engine(device="cuda"), on_gpu(1)
    with qrefit.connect(engine, rollback_on=place, bucket_bytes=1) as link:
        assert link.sync(on_gpu(0)).rollback == ("host" if place == "host" else "gpu")
        with pytest.raises(qrefit.SyncError, match=f"{EXPERT} holds NaN.*still serves version 1"):
            link.sync(weights | {EXPERT: weights[EXPERT] * torch.nan})
        assert serves(engine, 0)
        allocated = torch.cuda.memory_allocated()
        link.sync(weights)
        assert serves(engine, 1) and torch.cuda.memory_allocated() <= allocated
