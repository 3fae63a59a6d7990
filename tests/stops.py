"""Stops, continues or kills a rank, a front end or a trainer at one step of a sync, while requests keep coming.

Even versions are the weights of one checkpoint and odd ones of another, so each reply shows whether it is whole.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple, Protocol

import qrefit
from qrefit._weights import Checkpoint
from tests.sglang.faults import qrefit_test_strikes as strikes
from tests.sharded.pool import SLOW_IMPORTS

LEASE = 3
PATIENCE = 120
SLACK = 3  # For a busy machine, and for the rest of a sync that other engines finish.
VICTIMS = ("rank", "front", "trainer")
ACTIONS = ("stop", "nap", "kill")  # A stop lasts until the sync has failed, and a nap a fraction of a lease.
_PAUSED = ["suspend", "rebuild", "rebuild+1", "rebuild+2", "vote", "proceed", "end"]
# For each kind of link, the steps that its ranks take. `+1` is the second of that name.
MODES = {
    "shm": ({"transport": "shm"}, ["begin", "shares", "open", *_PAUSED]),
    "bytes": ({"transport": "bytes"}, ["begin", "open", *_PAUSED]),
    "broadcast": ({"transport": "broadcast"}, ["begin", "open", "arrive", *_PAUSED]),
    "nixl": ({"transport": "nixl"}, ["open", "arrive", "rebuild", "rebuild+1", "vote"]),
    "block": ({"transport": "shm", "on_failure": "block"}, ["suspend", "rebuild", "rebuild+1", "vote", "proceed"]),
    "delta": (
        {"delta": True},
        ["image_open", "begin", "stage", "stage+1", "image_seal", "image_rebuild", "vote", "end"],
    ),
}


class Target(Protocol):
    """A server whose ranks have `strikes` planted. `front` and `ranks` are process ids."""

    url: str
    key: str | None
    folder: Path
    checkpoints: list
    front: int
    ranks: list[int]

    def request(self) -> int:
        """Generates, asserts that all of the reply comes from the version that it names, and returns that."""

    def restart(self) -> None: ...

    def close(self) -> None: ...


class Case(NamedTuple):
    victim: str
    action: str
    step: str
    mode: str = "shm"

    def __str__(self):
        return "-".join(self)


def all_cases(modes=MODES):
    steps = [(step, mode) for mode in modes for step in MODES[mode][1]]
    return [Case(victim, action, *step) for step in steps for victim in VICTIMS for action in ACTIONS]


@functools.cache
def forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)  # A process has one fork server, so all tests name the same.
    return context


def sync_and_exit(url, checkpoint, options):
    qrefit.connect(url, bucket_bytes=300_000, **options).sync_async(dict(Checkpoint(checkpoint).items()))


def _train(pipe):
    """Keeps one link at a time, and answers each order with its result or its error."""
    link, weights = None, functools.cache(lambda folder: dict(Checkpoint(folder).items()))
    while True:
        order, *arguments = pipe.recv()
        try:
            if order == "connect":
                if link is not None:
                    link.close()
                link = qrefit.connect(arguments[0], lease_seconds=LEASE, bucket_bytes=300_000, **arguments[1])
                pipe.send(None)
            else:
                pipe.send(link.sync(weights(arguments[0]), version=arguments[1]))
        except qrefit.QrefitError as error:
            pipe.send(error)


class Trainer:
    """A process of its own, so that it can be stopped and killed."""

    def __init__(self):
        self._start()

    def _start(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = forks().Process(target=_train, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def close(self):
        self.process.kill()
        self.process.join()

    def restart(self):
        self.close()
        self._start()

    def order(self, *order):
        self._pipe.send(order)

    def outcome(self):
        assert self._pipe.poll(PATIENCE), "The trainer's call does not end."
        return self._pipe.recv()

    def do(self, *order):
        self.order(*order)
        if isinstance(outcome := self.outcome(), Exception):
            raise outcome


@contextlib.contextmanager
def _requests(request, may_fail):
    over = threading.Event()

    def client():
        while not over.wait(0.05):
            with contextlib.suppress(*((OSError, HTTPException) if may_fail else ())):
                request()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(client)
        try:
            yield
        finally:
            over.set()
    running.result()


def _await_strike(folder):
    deadline = time.monotonic() + PATIENCE
    while (when := strikes.struck(folder)) is None:
        assert time.monotonic() < deadline, "The sync has no such step."
        time.sleep(0.01)
    return when


def _continue(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


_VERSIONS = itertools.count(1000, 4)


def run(case, target, trainer, others=(), restart=True):
    """Returns for how long the failure held anyone up. `others` are the URLs of healthy engines on the same link.

    A server that was killed is started again if `restart` says so, and closed otherwise.
    """
    victim, action, step, mode = case
    connection = "connect", [target.url, *others], {"api_key": target.key, **MODES[mode][0]}
    old = next(_VERSIONS)
    new, (op, _, skip) = old + 1, step.partition("+")
    trainer.do(*connection)
    trainer.do("sync", target.checkpoints[0], old)
    if op in ("shares", "open"):  # Only a link's first sync has these.
        trainer.do(*connection)
    rank = len(step) % len(target.ranks)  # Some steps have one rank, and some the other.
    pid = {"rank": target.ranks[rank], "front": target.front, "trainer": trainer.process.pid}[victim]
    number = signal.SIGKILL if action == "kill" else signal.SIGSTOP
    strikes.arm(target.folder, op, skip=int(skip or 0), rank=rank, pid=pid, signal=number)
    engine_dies = action == "kill" and victim != "trainer"

    def request():
        """The version that is served. Without a rollback copy the engine may serve none."""
        with contextlib.suppress(*[qrefit.EngineBlocked] * (mode == "block")):
            return target.request()
        return None

    with _requests(request, may_fail=engine_dies):
        try:
            trainer.order("sync", target.checkpoints[1], new)
            struck = _await_strike(target.folder)
            if action == "nap":
                time.sleep(LEASE / 6)
                _continue(pid)
            if victim == "trainer" and action != "nap":
                request()  # It is held until the lease ends, if the engine was paused.
                waited = time.time() - struck
                if action == "stop":
                    time.sleep(max(0, 1.2 * LEASE - waited))
                    _continue(pid)
                outcome = trainer.outcome() if action == "stop" else None
            else:
                outcome = trainer.outcome()
                waited = time.time() - struck
        finally:
            _continue(pid)
            if engine_dies:
                target.restart() if restart else target.close()
    assert waited < 2 * LEASE + SLACK

    if action == "nap":
        assert isinstance(outcome, qrefit.SyncReport), outcome
    elif victim != "trainer":
        assert isinstance(outcome, qrefit.SyncError), outcome
        failed, *healthy = outcome.engines
        assert (failed.name, failed.state) == (target.url, "unknown"), outcome
        assert [(each.name, each.state, each.version) for each in healthy] == [(url, "serving", new) for url in others]
    if engine_dies and not restart:
        return waited
    served = request()
    if engine_dies:
        assert served == 0
    elif isinstance(outcome, qrefit.SyncReport):
        assert served == new
    elif outcome is not None and (told := outcome.engines[0].version) is not None:
        assert served == told
    else:  # Only a commit that had reached the engine can still have gone through.
        assert served in (old, None) or (served == new and victim != "rank")

    if outcome is None:
        trainer.restart()
        trainer.do(*connection)
    trainer.do("sync", target.checkpoints[1], old + 3)
    assert target.request() == old + 3
    return waited
