"""Waits that would otherwise have no end: an engine that falls silent, and a drain that nobody waits for any more."""

import signal
import threading
import time
from contextlib import contextmanager

import pytest

import qrefit
from tests import refit
from tests.http_engine import serving
from tests.refit import serves


def test_a_silent_engine_is_dropped_and_the_other_commits():
    silent, healthy, stalled, released = refit.engine(), refit.engine(), threading.Event(), threading.Event()

    def stall(body):
        if b'"number":1,' in body[:200]:
            stalled.set()
        if stalled.is_set():
            released.wait()
        return body

    with serving(silent) as first, serving(healthy) as second:
        with qrefit.connect([first.url, second.url], lease_seconds=4, transport="bytes", bucket_bytes=300_000) as link:
            first.damage = stall
            try:
                with pytest.raises(qrefit.SyncError, match=r"Engine 0 .*not answered for 4 s.*other engines serve"):
                    link.sync(refit.weights(1))
            finally:
                released.set()
            assert serves(healthy, 1)
            assert link.sync(refit.weights(1)).version == 2
        assert serves(silent, 1)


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
