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
    return inbox


def is_named(place):
    return Path("/dev/shm", place.offer["handles"][0]).exists()


def test_a_rank_reads_what_the_front_end_wrote_also_after_the_buffer_has_grown(inbox):
    for size in (SIZE, 20 << 20):
        room = inbox.lend(size)
        room[-3:] = b"abc"
        place = inbox.place_of(room[-3:])
        ranks = Opened(place.offer, torch.device("cpu"))
        inbox.opened(place)
        assert bytes(ranks.tensors[0][place.start : place.stop].tolist()) == b"abc" and not is_named(place)
        assert inbox.place_of(memoryview(b"abc")) is None
        inbox.take_back(room)
        again = inbox.lend(SIZE)
        assert (inbox.place_of(again).token, inbox.place_of(again).offer) == (place.token, None)
        inbox.take_back(again)


@pytest.mark.parametrize("error", [None, OSError("too late")])
def test_a_request_that_stalls_and_wakes_cannot_touch_the_next_ones_buffer(inbox, error):
    stalled = inbox.lend(SIZE)
    old = inbox.place_of(stalled)
    room = inbox.lend(SIZE)
    room[:3], stalled[:3] = b"new", b"old"
    inbox.opened(old, error)
    inbox.take_back(stalled)
    place = inbox.place_of(room)
    assert inbox.place_of(stalled) is None and bytes(room[:3]) == b"new"
    assert place.token != old.token and is_named(place) and not is_named(old)
    inbox.take_back(room)
    assert not is_named(place)


def test_a_full_dev_shm_is_said_once_and_frames_go_in_messages(inbox, monkeypatch, caplog):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with caplog.at_level(logging.WARNING, "qrefit"):
        assert inbox.lend(SIZE) is None and inbox.lend(SIZE) is None
    assert [record.getMessage().rpartition(": ")[2] for record in caplog.records] == ["No space left on device"]
