"""Any sequence of messages, from any number of trainers, against a model of the transaction.

The buckets are those of the first release, since they carry their own bytes.
"""

import functools
import itertools
import time

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import qrefit
from qrefit._sender import Sender
from tests import refit
from tests.live import addresses

IDS = itertools.count()


@functools.cache
def shared_engine():
    return refit.engine()


@functools.cache
def buckets(seed):
    sender = Sender(shared_engine()._manifest)
    buffers = (torch.zeros(sender.buffer_size(500_000), dtype=torch.uint8) for _ in itertools.count())
    found = []
    for runs, data in sender.buckets(refit.weights(seed), buffers, 1 << 30):
        members = [[entry, first, stop - first, offset] for entry, ((first, stop), *_), offset in runs]
        place = {"number": len(found), "token": "", "buffer": 0}
        found.append(({"op": "bucket", **place, "nbytes": len(data), "runs": members}, data))
    return found


def begin(engine, rollback="auto", lease=600):
    terms = {"digest": engine._manifest.digest, "token": "", "verify": False, "in_flight": "drain"}
    return {"op": "begin", "attempt": str(next(IDS)), "rollback": rollback, "lease": lease, **terms}


class Transaction(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.engine = shared_engine()
        with qrefit.connect(self.engine) as link:
            link.sync(refit.weights(0), version=0)
        self.call, self.addresses = self.engine._qrefit.call, addresses(self.engine)
        self.seed, self.version = 0, 0  # What must be served. None when blocked.
        self.open = None
        self.history = []

    def send(self, message, payload=b""):
        message = {"attempt": self.open["id"]} | message
        self.history.append((message, payload))
        return self.call(message, payload)

    def fail(self):
        if self.open and self.open["written"] and not self.open["keeps"]:
            self.seed = self.version = None
        self.open = None

    @rule(seed=st.sampled_from([0, 1]), rollback=st.sampled_from(["auto", None]))
    def begin(self, seed, rollback):
        self.fail()
        message = begin(self.engine, rollback)
        keeps = rollback and self.seed is not None
        self.open = {"id": message["attempt"], "seed": seed, "sent": 0, "written": False, "keeps": keeps}
        assert "error" not in self.send(message)

    @precondition(lambda self: self.open and self.open["sent"] < len(buckets(0)))
    @rule(count=st.sampled_from([1, 2, 99]))
    def send_buckets(self, count):
        for bucket in buckets(self.open["seed"])[self.open["sent"] :][:count]:
            assert "error" not in self.send(*bucket)
            self.open["sent"] += 1
            self.open["written"] = True

    @precondition(lambda self: self.open and self.open["sent"] < len(buckets(0)) - 1)
    @rule()
    def skip_a_bucket(self):
        assert "was due" in self.send(*buckets(self.open["seed"])[self.open["sent"] + 1])["error"]
        self.fail()

    @precondition(lambda self: self.open and self.open["sent"])
    @rule()
    def send_entries_again_under_a_new_number(self):
        message, payload = buckets(self.open["seed"])[0]
        assert "twice" in self.send(message | {"number": self.open["sent"]}, payload)["error"]
        self.fail()

    @precondition(lambda self: self.open)
    @rule(run=st.sampled_from([[9999, 0, 1, 0], [0, 0, 2, 0], [0, 0, 1, 1 << 40], [0, -1, 1, 0], [0, 0], ["0"] * 4]))
    def send_a_run_that_cannot_be(self, run):
        message, payload = buckets(0)[0]
        assert "error" in self.send(message | {"number": self.open["sent"], "runs": [run]}, payload)
        self.fail()

    @precondition(lambda self: self.open)
    @rule(version=st.integers(0, 99))
    def commit(self, version):
        reply = self.send({"op": "commit", "version": version})
        if self.open["sent"] == len(buckets(0)):
            assert reply["committed"] == version
            self.seed, self.version, self.open = self.open["seed"], version, None
        else:
            assert "never arrived" in reply["error"]
            self.fail()

    @precondition(lambda self: self.open)
    @rule()
    def abort(self):
        self.send({"op": "abort"})
        self.fail()

    @precondition(lambda self: self.history)
    @rule(data=st.data())
    def repeat_any_message(self, data):
        self.call(*self.history[data.draw(st.integers(0, len(self.history) - 1))])

    @invariant()
    def one_whole_version_or_none(self):
        assert addresses(self.engine) == self.addresses
        state = self.call({"op": "usage"})["state"]
        if self.open and self.open["sent"]:
            assert state == "updating" and self.engine._qrefit._closed_for
        elif self.seed is None:
            assert state == "blocked"
            with pytest.raises(qrefit.EngineBlocked):
                self.engine.logprobs(refit.TOKENS)
        else:
            assert state == "serving" and self.engine.version == self.version and refit.serves(self.engine, self.seed)


TestTransaction = Transaction.TestCase
TestTransaction.settings = settings(max_examples=40, stateful_step_count=25)


def test_the_lease_ends_the_attempt_of_a_silent_trainer():
    engine = refit.engine()
    call, message = engine._qrefit.call, begin(engine, lease=0.5)
    attempt = {"attempt": message["attempt"]}
    call(message)
    call(buckets(1)[0][0] | attempt, buckets(1)[0][1])
    assert not refit.serves(engine, 0)
    engine.logprobs(refit.TOKENS)  # Waits for the rollback.
    assert refit.serves(engine, 0)
    assert "lease ended" in call(buckets(1)[1][0] | attempt, buckets(1)[1][1])["error"]


def test_heartbeats_keep_a_slow_trainer_in():
    def slowly():
        yield from refit.weights(1).items()
        time.sleep(4.5)

    engine = refit.engine()
    with qrefit.connect(engine, lease_seconds=3, bucket_bytes=1) as link:
        link.sync(slowly())
    assert refit.serves(engine, 1)
