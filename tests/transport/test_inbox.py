"""The inbox lends one buffer to one frame at a time, and gives way when shared memory fails."""

import logging
import os
from pathlib import Path

import pytest
import torch

from qrefit._transport.buffers import Opened
from qrefit._transport.inbox import Inbox

SIZE = 100_000


@pytest.fixture
def inbox():
    inbox = Inbox()
    inbox.is_open = True
    yield inbox
    inbox.opened()


def test_a_rank_reads_what_the_front_end_wrote_also_after_the_buffer_has_grown(inbox):
    for size in (SIZE, 20 << 20):
        room = inbox.lend(size)
        room[-3:] = b"abc"
        ranks = Opened(offer := inbox.offer, torch.device("cpu"))
        inbox.opened()
        assert not Path("/dev/shm", offer["handles"][0]).exists()
        assert bytes(ranks.tensors[0][slice(*inbox.place_of(room[-3:]))].tolist()) == b"abc"
        assert inbox.place_of(memoryview(b"abc")) is None
        assert inbox.lend(SIZE) is None
        inbox.take_back()


def test_a_full_dev_shm_is_said_once_and_frames_go_in_messages(inbox, monkeypatch, caplog):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with caplog.at_level(logging.WARNING, "qrefit"):
        assert inbox.lend(SIZE) is None and inbox.lend(SIZE) is None
    assert [record.getMessage().rpartition(": ")[2] for record in caplog.records] == ["No space left on device"]
