"""An embedded engine behind a real socket, with a network that loses and damages things."""

import gc
import os
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qrefit
from qrefit._transport import wire
from tests import refit
from tests.http_engine import serving
from tests.refit import serves


@pytest.fixture
def server():
    with serving(refit.engine()) as server:
        yield server


@pytest.mark.parametrize(("transport", "used"), [("auto", "shm"), ("bytes", "bytes")])
def test_syncs_leave_nothing_behind(server, transport, used):
    def holdings():
        gc.collect()
        process = psutil.Process()
        tensors = sum(type(each) in (torch.Tensor, torch.nn.Parameter) for each in gc.get_objects())
        return (
            process.num_fds(),
            tensors,
            len([m for m in process.memory_maps(False) if "memfd:qrefit" in m.path]),
        )

    weights = [refit.weights(seed) for seed in (0, 1)]
    with qrefit.connect(server.url, transport=transport, bucket_bytes=200_000) as link:
        assert link.sync(weights[1]).transport == used and serves(server.engine, 1)
        assert link.verify(weights[1]) == []
        assert not Path(link._parts.outlet._giver._path).exists()
        before = holdings()
        for step in range(31):
            link.sync(weights[step % 2])
        assert holdings() == before
    assert serves(server.engine, 0) and holdings()[2] == 0


def test_every_reply_is_lost_once_and_every_message_applied_once(server):
    seen = set()
    with qrefit.connect(server.url, bucket_bytes=500_000) as link:
        server.loses_reply = lambda body: body not in seen and not seen.add(body)
        assert link.sync(refit.weights(1)).version == 1
    assert serves(server.engine, 1) and len(seen) > 4


def test_a_damaged_bucket_is_refused_and_rolled_back(server):
    def damage(body):
        body[-1] ^= b'"op":"put"' in body[:200] and b'"number":2,' in body[:400]
        return body

    server.damage = damage
    with qrefit.connect(server.url, transport="bytes", bucket_bytes=1) as link:  # noqa: SIM117
        with pytest.raises(qrefit.SyncError, match=r"checksum.*still serves version 0"):
            link.sync(refit.weights(1))
    assert serves(server.engine, 0)


def test_an_engine_that_restarted_gets_the_buffers_again_and_no_old_version_number(server):
    with qrefit.connect(server.url) as link:
        link.sync(refit.weights(0))
        server.engine = refit.engine()
        report = link.sync(refit.weights(1))
        assert (report.transport, report.version) == ("shm", 2)
    assert serves(server.engine, 1)


def test_shared_memory_that_fails_is_announced_or_refused(server, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    with qrefit.connect(server.url) as link, pytest.warns(UserWarning, match="shm does not reach.*memfd"):
        assert link.sync(refit.weights(1)).transport in ("nixl", "broadcast")
    assert serves(server.engine, 1)
    refused = pytest.raises(qrefit.SyncError, match=r"shm does not reach.*memfd.*still serves version 1")
    with qrefit.connect(server.url, transport="shm") as link, refused:
        link.sync(refit.weights(0))


@pytest.mark.parametrize("mode", [{}, {"delta": True}])
@pytest.mark.parametrize(("transport", "lane"), [("shm",) * 2, ("bytes",) * 2, ("broadcast", "gloo"), ("nixl",) * 2])
def test_every_transport_carries_every_kind_of_sync(server, transport, lane, mode):
    with qrefit.connect(server.url, transport=transport, bucket_bytes=300_000, **mode) as link:
        first, second = (link.sync(refit.weights(1)) for _ in range(2))
        assert (first.transport, first.lanes) == (transport, ({lane: (0,)},)) and serves(server.engine, 1)
        assert first.bytes_by_rank == (first.bytes_sent,) and (second.bytes_sent < 10_000) == bool(mode)
        assert link.verify(refit.weights(1)) == []


def test_only_qrefits_own_buffers_can_be_opened(server, tmp_path):
    (tmp_path / "file").write_bytes(bytes(64))
    offer = {"op": "attach", "kind": "shm", "size": 64, "token": "00" * 16, "handles": [str(tmp_path / "file")] * 2}
    assert "not the name of a qrefit buffer" in server.engine._qrefit.call(offer)["error"]


def test_an_engine_that_is_gone_is_named(server):
    with qrefit.connect(server.url) as link:
        server.loses_reply = lambda body: True
        with pytest.raises(qrefit.SyncError, match=f"{server.url} cannot be reached.*state is unknown"):
            link.sync(refit.weights(1))


def test_a_key_cannot_add_headers(server):
    with pytest.raises(qrefit.QrefitError, match="api_key"):
        qrefit.connect(server.url, api_key="key\r\nHost: other")


@given(payload=st.binary(max_size=64), data=st.data())
def test_any_damage_to_a_frame_is_noticed(payload, data):
    body = bytearray(wire.frame({"op": "hello"}, payload) + payload)
    assert wire.unframe(body, 64) == ({"op": "hello"}, payload)
    place = data.draw(st.integers(0, len(body) - 1))
    flipped = body[:place] + bytes([body[place] ^ data.draw(st.integers(1, 255))]) + body[place + 1 :]
    for damaged in (flipped, body[:place], body + b"\0"):
        with pytest.raises(qrefit.SyncError):
            wire.unframe(damaged, 64)


def test_a_size_beyond_the_manifests_is_refused_from_the_header():
    with pytest.raises(qrefit.SyncError, match="larger than this model can need"):
        wire.frame_size(wire.frame({}, bytes(65))[: wire.HEADER_BYTES], 64)
