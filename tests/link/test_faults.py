"""Whatever fails, the engine keeps the old version's bytes or refuses to generate, and the next sync succeeds."""

import itertools
import threading

import pytest
import torch

import qrefit
from qrefit._link import attempt
from qrefit._receiver import layer, receiver, rollback
from qrefit.engines._embedded.loader import Loader
from qrefit.engines._embedded.packed import Packed
from tests import refit
from tests.live import addresses
from tests.refit import EXPERT, TOKENS, fail_at, serves

NORM = "model.norm.weight"


def changed(name, change):
    return lambda pairs: [(n, change(t.clone()) if n == name else t) for n, t in pairs]


def spoiled(value):
    def spoil(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return spoil


BAD_WEIGHTS = {
    "missing": (lambda pairs: [pair for pair in pairs if pair[0] != EXPERT], f"{EXPERT} is missing"),
    "unknown": (lambda pairs: [*pairs, ("model.nrom.weight", torch.ones(1))], f"model.nrom.weight is not.*{NORM}"),
    "repeated": (lambda pairs: [*pairs, (EXPERT, dict(pairs)[EXPERT])], f"{EXPERT} comes twice"),
    "misshapen": (changed(EXPERT, lambda t: t[1:]), f"{EXPERT} has shape"),
    "quantized": (changed(EXPERT, lambda t: t.to(torch.float8_e4m3fn)), f"{EXPERT} is torch.float8_e4m3fn"),
    "integer": (changed(NORM, torch.Tensor.long), f"{NORM} is torch.int64"),
    "no tensor": (changed(EXPERT, torch.Tensor.tolist), f"{EXPERT} is a list"),
    "NaN": (changed(EXPERT, spoiled(torch.nan)), f"{EXPERT} holds NaN"),
    "infinity": (changed(NORM, spoiled(-torch.inf)), f"{NORM} holds NaN or infinity"),
    "too large for BF16": (changed(NORM, lambda t: spoiled(3.4e38)(t.float())), f"{NORM} holds NaN or infinity"),
}


@pytest.fixture
def engine():
    return refit.engine()


def assert_whole_or_blocked(engine, message):
    if "still serves version 0" in message:
        assert serves(engine, 0) and engine.version == 0
        engine.logprobs(TOKENS)
    else:
        assert "blocked" in message
        with pytest.raises(qrefit.EngineBlocked, match="until a sync succeeds"):
            engine.logprobs(TOKENS)


@pytest.mark.parametrize("on_failure", ["rollback", "block"])
@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("fault", BAD_WEIGHTS)
def test_bad_weights_are_named(engine, fault, form, on_failure):
    spoil, expected = BAD_WEIGHTS[fault]
    before = addresses(engine)
    with qrefit.connect(engine, bucket_bytes=1, on_failure=on_failure) as link:
        with pytest.raises(qrefit.SyncError, match=expected) as error:
            link.sync(form(spoil(list(refit.weights(1).items()))))
        assert on_failure == "block" or "still serves version 0" in str(error.value)
        assert_whole_or_blocked(engine, str(error.value))
        assert link.sync(refit.weights(1)).version == 1
    assert serves(engine, 1) and addresses(engine) == before
    engine.logprobs(TOKENS)


STEPS = {
    "copy plan": (layer.Plan, "run"),
    "post-processing": (Packed, "post_process"),
    "census": (layer, "check_fit"),
    "fold": (layer, "bits"),
    "rollback copy": (rollback.Rollback, "save"),
    "bucket": (receiver.Receiver, "receive"),
    "begin": (receiver.Receiver, "begin"),
    "vote": (receiver.Receiver, "vote"),
    "between reading and committing": (attempt.Attempt, "start"),
}


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("step", STEPS)
def test_a_fault_at_every_call_of_every_step_is_rolled_back(engine, step, error):
    weights, before = refit.weights(1), addresses(engine)
    with qrefit.connect(engine, bucket_bytes=200_000) as link:
        link.sync(refit.weights(0), version=0)
        for call in itertools.count():
            with pytest.MonkeyPatch.context() as monkeypatch:
                fail_at(monkeypatch, *STEPS[step], call, error)
                try:
                    link.sync(weights)
                    break
                except (qrefit.SyncError, KeyboardInterrupt) as raised:
                    assert isinstance(raised, KeyboardInterrupt) == (error is KeyboardInterrupt)
                    assert "still serves version 0" in str(raised)
            assert serves(engine, 0) and addresses(engine) == before
    assert call > 0 and serves(engine, 1) and engine.version == 1


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_source_that_fails_after_any_tensor_is_rolled_back(engine, error):
    pairs = list(refit.weights(1).items())

    def source(count):
        yield from pairs[:count]
        raise error("the trainer broke")

    with qrefit.connect(engine, bucket_bytes=1) as link:
        for count in range(len(pairs) + 1):
            with pytest.raises((qrefit.SyncError, KeyboardInterrupt), match="still serves version 0") as raised:
                link.sync(source(count))
            assert isinstance(raised.value.__cause__, error) and serves(engine, 0)


def test_a_loader_that_fails_is_reported_before_anything_is_written(engine, monkeypatch):
    with qrefit.connect(engine, on_failure="block") as link:
        with monkeypatch.context() as patch:
            fail_at(patch, Loader, "load", 3, OSError)
            with pytest.raises(qrefit.SyncError, match=r"rebuild model\..*OSError: injected.*still serves version 0"):
                link.sync(refit.weights(1))
        assert serves(engine, 0)
        link.sync(refit.weights(1))
    assert serves(engine, 1)


def test_a_failed_rollback_blocks_the_engine(engine, monkeypatch):
    with qrefit.connect(engine) as link:
        with monkeypatch.context() as patch:
            fail_at(patch, receiver.Receiver, "vote", 0, RuntimeError)
            fail_at(patch, rollback, "_copy", len(link._manifest.layers), RuntimeError)
            with pytest.raises(qrefit.SyncError, match="blocked") as error:
                link.sync(refit.weights(1))
        assert_whole_or_blocked(engine, str(error.value))
        assert link.sync(refit.weights(1)).version == 1
    assert serves(engine, 1)


def test_one_engine_of_several_fails_and_the_others_finish(engine, monkeypatch):
    other = refit.engine()
    with qrefit.connect([other, engine]) as link:
        with monkeypatch.context() as patch:
            fail_at(patch, engine._receiver, "vote", 0, RuntimeError)
            with pytest.raises(
                qrefit.SyncError, match=r"Engine 1 .*injected.*version 0.*other engines serve version 1"
            ):
                link.sync(refit.weights(1))
        assert serves(engine, 0) and serves(other, 1)
        assert link.sync(refit.weights(1)).version == engine.version == other.version == 2
    assert serves(engine, 1)


def test_verify_names_what_differs_and_changes_nothing(engine):
    weights = refit.weights(0)
    with qrefit.connect(engine) as link:
        assert link.verify(weights) == []
        weights[EXPERT] = -weights[EXPERT]
        assert link.verify(weights) == ["model.layers.1.mlp.experts.packed_gate_up_proj.weight"]
        assert serves(engine, 0) and engine.version == 0
        name = "model.layers.0.mlp.experts.packed_down_proj.method.global_scale"
        engine.live_tensors()[name].mul_(2)
        assert link.verify(refit.weights(0)) == [name]


@pytest.mark.parametrize("in_flight", ["drain", "abort", "continue"])
def test_requests_in_flight(engine, in_flight):
    started, seen, outcome = threading.Event(), [], []

    def watch(tokens, scores):
        seen.append(engine.version)
        if len(seen) == 2:
            started.set()
            while not engine._qrefit.coordinator._open or engine._qrefit._closed_for is None:
                threading.Event().wait(0.001)
        return scores

    def request():
        try:
            outcome.append(engine.generate(TOKENS, min_new_tokens=60, max_new_tokens=60, logits_processor=[watch]))
        except qrefit.QrefitError as error:
            outcome.append(error)

    weights, thread = refit.weights(1), threading.Thread(target=request)
    with qrefit.connect(engine, in_flight=in_flight) as link:
        link.sync(refit.weights(0), version=0)
        thread.start()
        started.wait()
        link.sync(weights)
    thread.join()
    assert set(seen) == ({0, 1} if in_flight == "continue" else {0})
    assert "aborted" in str(outcome[0]) if in_flight == "abort" else len(seen) == 60


def test_a_request_that_slept_through_the_rehearsal_is_still_drained(engine):
    local, seen = engine._qrefit, []

    def request():
        with local.request():
            seen.append(engine.version)
            while not local._closed_for:
                threading.Event().wait(0.001)
            local.between_steps()
            seen.append(engine.version)

    # Holding the lock keeps the request from waking between the rehearsal's pause and the drain.
    thread = threading.Thread(target=request)
    thread.start()
    while not seen:
        threading.Event().wait(0.001)
    local.pause("continue", lambda: None)
    with local._changed:
        local.resume()
        local.pause("drain", lambda: None)
    local.publish(1, None)
    local.resume()
    thread.join()
    assert seen == [0, 0]


def test_a_wrong_dtype_in_a_mapping_is_found_before_the_pause(engine):
    weights = refit.weights(1)
    weights[EXPERT] = weights[EXPERT].to(torch.float8_e4m3fn)
    refused = pytest.raises(qrefit.SyncError, match=f"{EXPERT} is torch.float8.*still serves version 0")
    with qrefit.connect(engine, on_failure="block", bucket_bytes=1) as link, refused:
        link.sync(weights)


def test_an_interrupt_in_the_commit_leaves_the_new_version(engine, monkeypatch):
    fail_at(monkeypatch, engine._qrefit, "publish", 0, KeyboardInterrupt)
    with qrefit.connect(engine) as link, pytest.raises(KeyboardInterrupt, match=r"already completed.*version 1"):
        link.sync(refit.weights(1))
    assert serves(engine, 1) and engine.version == 1
    engine.logprobs(TOKENS)


def test_a_second_sleep_saves_no_wiped_memory(engine):
    def wipe():
        for tensor in engine.live_tensors().values():
            tensor.untyped_storage().fill_(0x3F)

    coordinator = engine._qrefit.coordinator
    with qrefit.connect(engine) as link:
        coordinator.sleep(wipe, wipes=True)
        coordinator.sleep(wipe, wipes=True)
        coordinator.wake()
        link.sync(refit.weights(1))
    assert serves(engine, 1)
