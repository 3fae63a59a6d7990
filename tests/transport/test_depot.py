"""The depot lends memory to frames, keeps it for the ranks, and gives way when shared memory fails."""

import logging
import os
from contextlib import closing

import pytest
import torch

from qrefit._transport.depot import Depot
from qrefit._transport.giver import Refused
from qrefit._transport.lane import Lane

SIZE = 100_000


def request(number, attempt="a"):
    return {"attempt": attempt, "source": 0, "share": "s", "number": number}


@pytest.fixture
def depot():
    depot = Depot(5)
    depot.giver.listen_near()
    depot.giver.withdraw()
    return depot


@pytest.fixture
def lane(depot):
    with closing(Lane(depot.giver.address, ["shm"], torch.device("cpu"), 5)) as lane:
        yield lane


def taken(lane, *arguments):
    return bytes(lane.take(request(*arguments), lambda silent: silent > 5).data.tolist())


def upload(depot, number, text, size=SIZE):
    room = depot.lend(size)
    room[-3:] = text
    depot.put(request(number), {}, room[-3:])
    depot.take_back(room)


def test_a_parcel_stays_until_its_round_is_released_and_then_its_room_is_used_again(depot, lane):
    upload(depot, 0, b"abc")
    upload(depot, 1, b"def")
    assert (taken(lane, 0), taken(lane, 1)) == (b"abc", b"def")
    depot.release("a", 0)
    upload(depot, 2, b"ghi")
    assert (taken(lane, 1), taken(lane, 2), len(depot._rooms)) == (b"def", b"ghi", 2)
    with pytest.raises(Refused, match="no longer held"):
        taken(lane, 0)
    depot.end("a")
    upload(depot, 3, b"jkl", 20 << 20)
    with pytest.raises(Refused, match="has ended"):
        taken(lane, 3)
    assert len(depot._rooms) == 2


def test_a_request_that_stalls_and_wakes_cannot_touch_the_next_ones_memory(depot, lane):
    stalled = depot.lend(SIZE)
    upload(depot, 0, b"new")
    stalled[-3:] = b"old"
    depot.take_back(stalled)
    assert taken(lane, 0) == b"new"


def test_shared_memory_that_fails_is_said_once(depot, monkeypatch, caplog):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with caplog.at_level(logging.WARNING, "qrefit"):
        upload(depot, 0, b"abc")
        upload(depot, 1, b"def")
    assert [record.getMessage().rpartition(": ")[2] for record in caplog.records] == ["No space left on device"]
    with closing(Lane(depot.giver.address, ["shm", "gloo"], torch.device("cpu"), 5)) as lane:
        assert lane.kind == "gloo" and taken(lane, 1) == b"def"
