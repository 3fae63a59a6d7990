"""Staged and delta syncs."""

import gc
import json
import random
import threading

import pytest
import torch
from safetensors.torch import save_file

import qrefit
from qrefit._bench.model import Shape
from qrefit._link import deltas, outlet
from qrefit._link.attempt import opening
from qrefit._receiver.layer import Layer
from qrefit._receiver.receiver import Receiver
from qrefit._transaction.inlet import Inlet
from qrefit._transaction.keeper import Keeper
from qrefit._transport import delta, packed
from tests import refit
from tests.http_engine import serving
from tests.live import addresses, differing, live_bytes
from tests.refit import EXPERT, TOKENS, fail_at, serves

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NO_CHANGES = delta.Changes(torch.empty(0, dtype=torch.int32), torch.empty(0, dtype=torch.uint8))
MODES = [{"staged": True}, {"delta": True}]


def nudged(weights, *names):
    """A few values of these tensors change sign, which leaves the largest magnitudes as they are."""
    changed = {name: weights[name].clone() for name in names}
    for tensor in changed.values():
        tensor.view(-1)[::97].neg_()
    return weights | changed


def fully_synced(weights):
    engine = refit.engine()
    with qrefit.connect(engine) as link:
        link.sync(weights)
    return live_bytes(engine)


@pytest.fixture
def engine():
    return refit.engine()


@pytest.fixture
def rebuilt(monkeypatch):
    names, original = [], Layer.refit
    monkeypatch.setattr(Layer, "refit", lambda self, image: (names.append(self.site.name), original(self, image)))
    return names


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("image_on", ["auto", "host"])
@pytest.mark.parametrize("bucket_bytes", [None, 1, 300_000])
@pytest.mark.parametrize("mode", MODES)
def test_there_and_back_equals_cold_loads(mode, bucket_bytes, image_on, device):
    engine, small = refit.engine(device=device), nudged(refit.weights(0), *refit.weights(0))
    before = addresses(engine)
    with qrefit.connect(engine, bucket_bytes=bucket_bytes, image_on=image_on, **mode) as link:
        for seed in (1, 0):
            link.sync(refit.weights(seed))
            assert serves(engine, seed)
        link.sync(dict(reversed([(name, tensor.to(device)) for name, tensor in small.items()])))
        assert link.verify(small) == [] and differing(live_bytes(engine), fully_synced(small)) == []
    assert addresses(engine) == before


def test_a_delta_is_small_and_rebuilds_only_the_layers_that_changed(engine, rebuilt):
    with qrefit.connect(engine, delta=True) as link:
        full = link.sync(refit.weights(1))
        rebuilt.clear()
        report = link.sync(nudged(refit.weights(1), EXPERT))
        assert rebuilt == ["model.layers.1"] and report.bytes_sent < full.bytes_sent / 500
        assert (full.rollback, report.rollback) == ("host", "image")
        assert link.sync(nudged(refit.weights(1), EXPERT)).version == 3 and len(rebuilt) == 1
        # Other weights altogether would make a delta larger than the bytes themselves.
        assert link.sync(refit.weights(0)).bytes_sent == full.bytes_sent and serves(engine, 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transport", ["shm", "bytes"])
def test_packed_deltas_arrive_and_a_cut_one_does_not_disturb_serving(monkeypatch, transport, device):
    if device == "cpu":
        monkeypatch.setattr(deltas, "can_pack", lambda image: True)
    engine, base, encode = refit.engine(device=device), refit.weights(1), packed.encode
    changed = {name: tensor.to(device) for name, tensor in nudged(base, EXPERT, "model.norm.weight").items()}
    options = {"delta": True, "transport": transport, "bucket_bytes": 300_000}
    with serving(engine) as server, qrefit.connect(server.url, **options) as link:
        full = link.sync(base)
        assert link.sync(changed).bytes_sent < full.bytes_sent / 100 and link.verify(changed) == []
        monkeypatch.setattr(packed, "encode", lambda *args: (encode(*args)[0], encode(*args)[1][:-4]))
        with pytest.raises(qrefit.SyncError, match=r"corrupt or cut.*still serves version 2"):
            link.sync(base)
        assert link.verify(changed) == []


def test_a_small_tensor_that_changes_altogether_does_not_cost_its_chunk(engine):
    base = refit.weights(1)
    with qrefit.connect(engine, delta=True) as link:
        link.sync(base)
        # Out of order, it lies between no neighbours of its own, as activation scales do between their padding.
        changed = base | {"model.norm.weight": -1.37 * base["model.norm.weight"]}
        stream = sorted(changed.items(), key=lambda pair: pair[0] != "model.norm.weight")
        assert link.sync(iter(stream)).bytes_sent < 2000 and link.verify(changed) == []


def test_a_callback_does_not_conclude_a_sync_in_the_background(engine, monkeypatch):
    threads, asked, registered = [], threading.Event(), threading.Event()
    vote = Receiver.vote
    monkeypatch.setattr(Receiver, "vote", lambda *args, **kwargs: registered.wait() and vote(*args, **kwargs))
    with qrefit.connect(engine, staged=True) as link:
        monkeypatch.setattr(link._agreement, "commit", lambda _: threads.append(threading.current_thread()))
        future = link.sync_async(refit.weights(1))
        future.add_done_callback(lambda done: done.result() and asked.set())
        registered.set()
        asked.wait()
        assert threads == []
    assert threads == [threading.current_thread()]


def test_an_image_that_the_trainers_gpu_cannot_hold(engine, monkeypatch):
    def image(entries, rounds, device, make=outlet.SenderImage):
        if device.type == "cuda":
            raise torch.OutOfMemoryError("full")
        return make(entries, rounds, device)

    monkeypatch.setattr(outlet, "SenderImage", image)
    monkeypatch.setattr(outlet, "Giver", lambda *terms, make=outlet.Giver: make(*terms[:2], torch.device("cpu")))
    with qrefit.connect(engine, staged=True, image_on="gpu") as strict, qrefit.connect(engine, staged=True) as link:
        strict._parts.outlet.gpu = link._parts.outlet.gpu = torch.device("cuda", 0)
        with pytest.raises(qrefit.SyncError, match=r"OutOfMemoryError.*still serves version 0"):
            strict.sync(refit.weights(1))
        with pytest.warns(UserWarning, match="goes to the host"):
            link.sync(refit.weights(1))
    assert serves(engine, 1)


def test_an_engine_that_is_behind_gets_all_of_the_image_unasked(engine):
    base, late = refit.weights(1), refit.engine()
    with serving(engine) as server, qrefit.connect(server.url, delta=True, transport="bytes") as link:
        full = link.sync(base).bytes_sent
        server.engine = refit.engine()  # A restart.
        assert link.sync(nudged(base, EXPERT)).bytes_sent == full
        assert link.sync(base).bytes_sent < full / 100 and serves(server.engine, 1)
        with qrefit.connect(server.engine) as other:
            other.sync(refit.weights(0))
        assert link.sync(base).bytes_sent == full and serves(server.engine, 1)
        link.add(late)
        link.sync(nudged(base, EXPERT))
        assert link.sync(base).bytes_sent < full / 100 and serves(server.engine, 1) and serves(late, 1)


@pytest.mark.parametrize("mode", MODES)
def test_the_engine_serves_and_the_trainer_trains_while_the_image_travels(engine, mode):
    arrived, release, weights = threading.Event(), threading.Event(), refit.weights(1)

    def slow_link(body):
        if b'"op":"put"' in body[:200] and b'"number":0,' not in body[:400]:
            arrived.set()
            release.wait()
        return body

    with serving(engine) as server, qrefit.connect(server.url, bucket_bytes=1, transport="bytes", **mode) as link:
        server.damage, expected = slow_link, engine.logprobs(TOKENS)
        future = link.sync_async(weights)
        for tensor in weights.values():
            tensor.fill_(torch.nan)
        arrived.wait()
        try:
            assert torch.equal(engine.logprobs(TOKENS), expected) and not future.done()
        finally:
            release.set()
        assert future.result().version == 1 and serves(engine, 1)


def test_a_failure_in_the_background_is_the_futures(engine, monkeypatch, caplog):
    with qrefit.connect(engine, staged=True) as link:
        with pytest.raises(qrefit.SyncError, match="is missing"):
            link.sync_async({})
        fail_at(monkeypatch, Receiver, "vote", 0, RuntimeError)
        future = link.sync_async(refit.weights(1))
        assert link.sync(refit.weights(1)).version == 1
    with pytest.raises(qrefit.SyncError, match=r"injected.*still serves version 0"):
        future.result()
    assert "injected" in caplog.text


@pytest.mark.parametrize("on_failure", ["rollback", "block"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda coded: coded[:-1], "corrupt or cut"), (lambda coded: delta.encode(NO_CHANGES), "trainer's digest")],
)
def test_a_wrong_delta_never_disturbs_serving(engine, monkeypatch, on_failure, damage, cause):
    encode, base = delta.encode, refit.weights(1)
    with qrefit.connect(engine, delta=True, on_failure=on_failure, bucket_bytes=1) as link:
        link.sync(base)
        with monkeypatch.context() as patch:
            patch.setattr(
                delta, "encode", lambda changes: damage(encode(changes)) if len(changes.steps) else encode(changes)
            )
            with pytest.raises(qrefit.SyncError, match=f"{cause}.*still serves version 1"):
                link.sync(nudged(base, EXPERT))
        assert serves(engine, 1) and link._replicas[0].replies["abort"].get("pause_seconds") is None
        link.sync(nudged(base, EXPERT))
    assert differing(live_bytes(engine), fully_synced(nudged(base, EXPERT))) == []


@pytest.mark.parametrize("transport", ["shm", "broadcast"])
def test_deltas_are_decoded_ahead_and_one_trip_to_the_ranks_takes_many(engine, monkeypatch, transport):
    """No round is staged until eight are decoded, which a lane's two buffers could not hold."""
    base, decoded, trips = refit.weights(1), threading.Semaphore(0), []
    decode, stage, arrive = Keeper.decode, Inlet.stage, Inlet._arrive_decoded

    def late(inlet, step, work):
        if not trips:
            inlet.has(step)
            assert all(decoded.acquire(timeout=60) for _ in range(8))
        trips.append(stage(inlet, step, work))
        return trips[-1]

    def on_another_thread(keeper, cargo):
        assert threading.current_thread().name == "qrefit-decoder"
        return decode(keeper, cargo)

    with serving(engine) as server, qrefit.connect(server.url, delta=True, bucket_bytes=1, transport=transport) as link:
        full, changed = link.sync(base), nudged(base, *(name for name in base if "proj" in name))
        monkeypatch.setattr("qrefit._transaction.inlet._STAGING_SECONDS", 600)
        monkeypatch.setattr(Inlet, "stage", late)
        monkeypatch.setattr(Inlet, "_arrive_decoded", lambda *args: (arrive(*args), decoded.release()))
        monkeypatch.setattr(Keeper, "decode", on_another_thread)
        link._free_buffers()  # New lanes, which know that method.
        report = link.sync(changed)
        assert trips[0]["rounds"] >= 8 and report.bytes_sent < full.bytes_sent / 10
        assert report.bytes_by_rank == (sum(trip["bytes"] for trip in trips),)
        monkeypatch.undo()
    assert differing(live_bytes(engine), fully_synced(changed)) == []


def test_whole_rounds_among_deltas_keep_their_buffers(engine):
    """A lane runs far ahead past deltas, and must still not overwrite a whole round that waits."""
    weights, chance = refit.weights(1), random.Random(0)
    with serving(engine) as server, qrefit.connect(server.url, delta=True, bucket_bytes=1, transport="shm") as link:
        link.sync(weights)
        for _ in range(4):
            weights |= {name: torch.randn_like(weights[name]) for name in chance.sample(list(weights), 20)}
            link.sync(weights)
    assert differing(live_bytes(engine), fully_synced(weights)) == []


def test_a_pushed_delta_on_another_base_is_refused(engine):
    with qrefit.connect(engine, delta=True) as link:
        link.sync(refit.weights(1))
        terms = opening(link._options, link._manifest, "", 0, verify=False).to_dict() | {"shares": False}
    call, chunk = engine._qrefit.call, {"start": 0, "nbytes": 256, "token": "", "buffer": 0}
    call(terms | {"attempt": "a"})
    assert (
        "another base" in call({"op": "chunk", "attempt": "a", "base": "0", **chunk}, delta.encode(NO_CHANGES))["error"]
    )
    assert serves(engine, 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_a_fault_in_the_rebuild_is_rolled_back(monkeypatch, mode, first, device):
    engine = refit.engine(device=device)
    with qrefit.connect(engine, bucket_bytes=300_000, **mode) as link:
        if not first:
            link.sync(refit.weights(0), version=0)
        for weights in (nudged(refit.weights(0), *refit.weights(0)), refit.weights(1)):
            with monkeypatch.context() as patch:
                fail_at(patch, Layer, "refit", 2, RuntimeError)
                with pytest.raises(qrefit.SyncError, match="still serves version 0"):
                    link.sync(weights)
            assert serves(engine, 0)
        link.sync(refit.weights(1))
    assert serves(engine, 1)


def test_an_engine_with_an_image_wakes_up_without_the_trainer(engine, monkeypatch):
    def wipe():
        for tensor in engine.live_tensors().values():
            tensor.untyped_storage().fill_(0x7F)

    with qrefit.connect(engine, staged=True) as link:
        link.sync(refit.weights(1), version=7)
        fail_at(monkeypatch, Receiver, "vote", 0, RuntimeError)
        with pytest.raises(qrefit.SyncError):
            link.sync(refit.weights(0))
    engine._qrefit.coordinator.sleep(wipe, wipes=True)
    assert not serves(engine, 1)
    engine._qrefit.coordinator.wake()
    assert serves(engine, 1) and engine.version == 7
    engine.logprobs(TOKENS)


def tensor_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type == "cpu"}.values())


@pytest.mark.sweep
def test_a_thousand_steps_with_random_faults_end_equal_to_a_cold_load(tmp_path):
    shape, recipe, chance = Shape(2, 2, 32, 64), qrefit.Recipe(linear="mxfp8", moe="nvfp4"), random.Random(0)
    weights = shape.weights(torch.device("cpu"), stacked=False)
    engine, names, encode, failures, held = (
        shape.engine(recipe, torch.device("cpu")),
        list(weights),
        delta.encode,
        0,
        [],
    )
    faults = [
        lambda patch: fail_at(patch, Layer, "refit", chance.randrange(2), RuntimeError),
        lambda patch: fail_at(patch, Receiver, "vote", 0, RuntimeError),
        lambda patch: fail_at(patch, delta, "decode", chance.randrange(3), MemoryError),
        lambda patch: patch.setattr(delta, "encode", lambda changes: encode(changes)[1:]),
        lambda patch: patch.setitem(weights, name := chance.choice(names), weights[name] * torch.inf),
        lambda patch: patch.delitem(weights, chance.choice(names)),
    ]
    with qrefit.connect(engine, delta=True, bucket_bytes=1) as link:
        link.sync(weights)
        for step in range(1000):
            for name in chance.sample(names, 3):
                weights[name].view(-1)[chance.randrange(weights[name].numel())] += chance.gauss(0, 0.02)
            before = live_bytes(engine.receiver) if chance.random() < 0.15 and step % 300 < 298 else None
            with pytest.MonkeyPatch.context() as patch:
                if before:
                    chance.choice(faults)(patch)
                try:
                    link.sync(weights)
                except qrefit.SyncError:
                    failures += 1
                    assert differing(live_bytes(engine.receiver), before) == []
            if step % 300 == 299:
                held.append(tensor_bytes())
        link.sync(weights)
    assert failures > 80 and len(set(held)) == 1
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(shape.config()))
    assert (
        differing(live_bytes(engine.receiver), live_bytes(qrefit.EmbeddedEngine(tmp_path, recipe, device="cpu"))) == []
    )
