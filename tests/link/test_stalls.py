"""Waits that would otherwise have no end, and what a trainer knows of its engines afterwards."""

import pickle
import signal
import threading
import time
from contextlib import contextmanager

import pytest

import qrefit
from qrefit._transport import groups, wire
from tests import refit, stops
from tests.http_engine import serving
from tests.refit import scales_in_use, serves
from tests.trainers import engine_scales, logprobs, tokens


@contextmanager
def endless_request(engine):
    """It lets a sync begin, and then holds up the drain. Yields an event for that moment."""
    local, running, draining, over = engine._qrefit, threading.Event(), threading.Event(), threading.Event()

    def run():
        with local.request():
            running.set()
            while not over.wait(0.001):
                local.between_steps()
                if local._closed_for == "drain":
                    draining.set()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        running.wait()
        yield draining
    finally:
        over.set()
        thread.join()


def test_ctrl_c_ends_a_drain():
    engine = refit.engine()

    def press(draining):
        draining.wait()
        time.sleep(0.5)  # Python drops an interrupt that lands in a finalizer, so the trainer is to be waiting.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without one.
    try:
        with serving(engine) as server, qrefit.connect(server.url) as link, endless_request(engine) as draining:
            threading.Thread(target=press, args=(draining,), daemon=True).start()
            with pytest.raises(KeyboardInterrupt, match="still serves version 0"):
                link.sync(refit.weights(1))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert serves(engine, 0)


def test_the_lease_ends_a_drain(monkeypatch):
    engine = refit.engine()
    with qrefit.connect(engine, lease_seconds=3) as link, endless_request(engine) as draining:
        tell = link._replicas[0].tell
        monkeypatch.setattr(link._replicas[0], "tell", lambda *args, **kw: draining.is_set() or tell(*args, **kw))
        with pytest.raises(qrefit.SyncError, match=r"silent for 3 s.*still serves version 0"):
            link.sync(refit.weights(1))
    assert serves(engine, 0)


@pytest.mark.parametrize("options", [{}, {"delta": True}])
def test_a_drain_that_takes_too_long_fails_and_serving_goes_on(options):
    engine = refit.engine()
    with qrefit.connect(engine, drain_seconds=0.5, **options) as link:
        with endless_request(engine):
            with pytest.raises(qrefit.SyncError, match=r"drain_seconds=0\.5.*still serves version 0"):
                link.sync(refit.weights(1))
            engine.logprobs(refit.TOKENS)
        assert serves(engine, 0) and link.sync(refit.weights(1)).version == 1


def test_a_request_that_is_stuck_in_its_own_callback_does_not_hold_a_sync_for_ever():
    engine, stuck, released = refit.engine(), threading.Event(), threading.Event()

    def read_nothing(ids, scores):
        stuck.set()
        released.wait()
        return scores

    options = {"max_new_tokens": 1, "logits_processor": [read_nothing]}
    threading.Thread(target=engine.generate, args=(refit.TOKENS,), kwargs=options).start()
    stuck.wait()
    with qrefit.connect(engine, in_flight="abort", drain_seconds=0.5) as link:
        try:
            with pytest.raises(qrefit.SyncError, match=r"drain_seconds=0\.5.*still serves version 0"):
                link.sync(refit.weights(1))
        finally:
            released.set()


def test_a_begin_that_comes_too_late_does_not_end_the_next_attempt():
    engine, held = refit.engine(), []

    def weights():
        yield from refit.weights(1).items()
        engine._qrefit.call(held[0])

    def hold_first_begin(body):
        if b'"op":"begin"' in body[:64]:
            held.append(wire.unframe(bytes(body), 0)[0])
            body[-1] ^= len(held) == 1
        return body

    with serving(engine) as server, qrefit.connect(server.url, bucket_bytes=300_000) as link:
        server.damage = hold_first_begin
        with pytest.raises(qrefit.SyncError):
            link.sync(refit.weights(1))
        link.sync(weights())
    assert serves(engine, 1)


def test_a_first_connection_that_never_returns_ends_the_sync(monkeypatch):
    """NCCL connects within a group's first transfer, where the group's timeout does not apply."""
    released = threading.Event()

    class Backend:
        def __init__(self, *_):
            pass

        def send(self, *_):
            released.wait()
            raise RuntimeError("given up")

        recv = send

    with serving(refit.engine()) as server, qrefit.connect(server.url, transport="broadcast", lease_seconds=1) as link:
        with monkeypatch.context() as patch:
            patch.setattr(groups, "new_backend", Backend)
            try:
                with pytest.raises(qrefit.SyncError, match=r"nothing moved over gloo.*still serves version 0"):
                    link.sync(refit.weights(1))
            finally:
                released.set()
        link.sync(refit.weights(1))
    assert serves(server.engine, 1)


@pytest.mark.parametrize("options", [{}, {"delta": True}])
def test_a_last_sync_in_the_background_outlives_the_program(options):
    def slowly(body):
        time.sleep(0.1)
        return body

    with serving(refit.engine()) as server:
        server.damage = slowly
        program = stops.forks().Process(target=stops.sync_and_exit, args=(server.url, refit._folder(1).name, options))
        program.start()
        program.join(stops.PATIENCE)
        assert program.exitcode == 0 and server.engine.version == 1 and serves(server.engine, 1)


@pytest.mark.parametrize("background", [False, True])
def test_an_error_tells_of_each_engine_and_the_trainer_keeps_up_with_those_that_committed(background):
    model, engine = refit.tiny_model("qwen3_moe", 1), refit.engine()
    qrefit.enable_qat(model, refit.RECIPE)
    logprobs(model, tokens())
    with serving(refit.engine()) as dead, qrefit.connect([dead.url, engine], transport="bytes") as link:
        with pytest.raises(qrefit.SyncError, match="whole number") as early:
            link.sync(model, version=-1)
        dead.loses_reply = lambda body: True
        with pytest.raises(qrefit.SyncError) as error:
            link.sync_async(model).result() if background else link.sync(model)
    assert [(each.state, each.version) for each in early.value.engines] == [("serving", 0)] * 2
    engines = [(each.name, each.state, each.version) for each in pickle.loads(pickle.dumps(error.value)).engines]
    assert engines == [(dead.url, "unknown", None), ("the embedded engine", "serving", 1)]
    assert scales_in_use(model) == set(engine_scales(engine).values()) and max(scales_in_use(model)) < 1
