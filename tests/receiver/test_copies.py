"""A plan's copies as one launch, and layers that are written entry by entry."""

import contextlib
import random

import pytest
import torch

import qrefit
from qrefit._receiver.assembly import Assembly
from qrefit._receiver.census import view
from qrefit._receiver.layer import Layer
from qrefit._receiver.rollback import Rollback
from qrefit._receiver.site import Copy, Side, _rows_of
from tests import refit
from tests.live import differing, live_bytes
from tests.refit import fail_at

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_rows_are_the_bytes_of_the_strided_copy():
    chance, found = random.Random(0), []

    def side(shape):
        strides = [chance.choice([1, 1, 1, 2])]
        for length in shape[:0:-1]:
            strides.insert(0, strides[0] * length + chance.choice([0, 0, 3]))
        return Side(torch.int16, 0, tuple(strides))

    for _ in range(300):
        shape = tuple(chance.randint(1, 4) for _ in range(chance.randint(1, 4)))
        copy, source = Copy("stack", 0, shape, side(shape), side(shape)), torch.arange(4000).byte()
        expected, target = torch.zeros_like(source), torch.zeros_like(source)
        view(expected, torch.int16, 0, shape, copy.target.stride).copy_(
            view(source, torch.int16, 0, shape, copy.source.stride)
        )
        found.append(rows := _rows_of(copy))
        for row in range(rows.number if rows else 0):
            target[row * rows.target_step :][: rows.width] = source[row * rows.source_step :][: rows.width]
        assert rows is None or torch.equal(target, expected), copy
    assert None in found and sum(bool(rows and rows.number > 1) for rows in found) > 50
    assert _rows_of(copy._replace(source=copy.source._replace(dtype=torch.float16))) is None


def unquantized(seed, device):
    return qrefit.EmbeddedEngine(refit._folder(seed).name, qrefit.Recipe(), device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_layer_larger_than_a_bucket_needs_no_staging_and_is_rolled_back_whole(device, monkeypatch):
    engine, cold = unquantized(0, device), [live_bytes(unquantized(seed, device)) for seed in range(2)]
    weights, staged, hold = refit.weights(1), [], Assembly._hold
    with qrefit.connect(engine) as link:
        entries = link._manifest.entries
    size = max(entry.nbytes() for entry in entries)
    assert size < sum(entry.nbytes() for entry in entries if entry.layer == "model.layers.0") / 2
    monkeypatch.setattr(Assembly, "_hold", lambda self, *a, **k: (hold(self, *a, **k), staged.extend(self._staged)))
    with qrefit.connect(engine, bucket_bytes=size) as link:
        for call in range(6):
            with monkeypatch.context() as patch, pytest.raises(qrefit.SyncError, match="still serves version 0"):
                fail_at(patch, Layer, "refit", call, RuntimeError)
                link.sync(weights)
            assert differing(live_bytes(engine), cold[0]) == []
        link.sync(weights)
        assert differing(live_bytes(engine), cold[1]) == [] and not staged
        assert link.verify(weights) == []


def test_reserved_memory_is_kept_until_the_link_closes(monkeypatch):
    engine, arenas, allocate = refit.engine(), [], Rollback._allocate
    monkeypatch.setattr(Rollback, "_allocate", lambda *args: arenas.append(allocate(*args)) or arenas[-1])
    for seed in (1, 0):
        with qrefit.connect(engine, rollback_on="reserved") as link:
            link.sync(refit.weights(seed))
            link.verify(refit.weights(seed))
            with monkeypatch.context() as patch, pytest.raises(qrefit.SyncError, match="still serves"):
                fail_at(patch, Layer, "refit", 2, RuntimeError)
                link.sync(refit.weights(1 - seed))
            assert refit.serves(engine, seed)
    assert arenas[0] is arenas[1] and arenas[1] is not arenas[2] and arenas[2] is arenas[3]


@pytest.mark.parametrize("event", ["a sleep", "a failed first sync", "an image"])
def test_reserved_memory_is_returned_once_it_is_of_no_use(event):
    engine = refit.engine()
    with qrefit.connect(engine, rollback_on="reserved", staged=event == "an image") as link:
        rollback = engine._receiver._rollback
        with contextlib.suppress(qrefit.SyncError):
            link.sync({} if event == "a failed first sync" else refit.weights(1))
        assert rollback._reserved is not None
        if event == "a sleep":
            engine._qrefit.coordinator.sleep(lambda: None, wipes=False)
        elif event == "an image":
            link.sync(refit.weights(0))
        else:
            link.close()
        assert rollback._reserved is None
