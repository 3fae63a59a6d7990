"""The first release's own code, from the repository's history, against today's."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import qrefit
from tests import rank_engine, refit

RELEASE = "03160c3"
TRAINER = """
import sys, qrefit
from qrefit._weights import Checkpoint
assert not hasattr(qrefit.Link, "check")
first, second = (dict(Checkpoint(folder).items()) for folder in sys.argv[2:])
options = {"shm": {}, "bytes": {}, "broadcast": {}}
for transport, more in [*options.items(), ("shm", {"staged": True}), ("bytes", {"delta": True})]:
    with qrefit.connect(sys.argv[1], transport=transport, bucket_bytes=300_000, **more) as link:
        for version, weights in ((2, first), (3, second), (5, second)):
            report = link.sync(weights, version=version)
        assert report.transport == transport and link.verify(second) == [] != link.verify(first)
        assert (report.bytes_sent < 10_000) == ("delta" in more)
    print(transport, flush=True)
    input()
"""
ENGINE = """
import sys
from tests import http_engine, refit
with http_engine.serving(refit.engine()) as server:
    print(server.url, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Starts a program of that release."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no commit {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    settings = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder / "src")}, "text": True}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return lambda *arguments: subprocess.Popen([sys.executable, "-c", *arguments], **settings, **pipes)


def test_its_trainer_refits_an_engine_of_two_ranks_and_todays_takes_turns_with_it(released, tmp_path):
    with (
        contextlib.closing(rank_engine.Server(tmp_path)) as server,
        released(TRAINER, server.url, *server.checkpoints) as trainer,
        qrefit.connect(server.url, delta=True) as link,
    ):
        for transport in ("shm", "bytes", "broadcast", "shm", "bytes"):
            assert trainer.stdout.readline().strip() == transport and server.request() == 5
            link.sync(refit.weights(0), version=6)
            assert server.request() == 6
            print(file=trainer.stdin, flush=True)
        assert trainer.wait() == 0


def test_its_engine_is_told_to_upgrade(released):
    with released(ENGINE) as engine, pytest.raises(qrefit.SyncError, match=r"older qrefit.*Upgrade qrefit in the eng"):
        qrefit.connect(engine.stdout.readline().strip())
