"""Real processes and signals: no call outlasts its deadline, no request sees a mixture, and the next sync succeeds."""

import contextlib
import os
import random
import signal
import subprocess
import time

import pytest

import qrefit
from qrefit._link.replica import Replica
from qrefit._transaction.supervisor import Supervisor
from tests import rank_engine, refit, stops
from tests.http_engine import serving
from tests.sglang.faults import qrefit_test_strikes as strikes
from tests.stops import LEASE, SLACK


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(rank_engine.Server(tmp_path_factory.mktemp("strikes"))) as server:
        yield server


@pytest.fixture(scope="module")
def trainer():
    with contextlib.closing(stops.Trainer()) as trainer:
        yield trainer


@pytest.fixture(scope="module")
def healthy():
    with serving(refit.engine()) as server:
        yield server.url


def _cases():
    """Each action on each victim runs always, at a step that the seed picks, and each mode too. The rest is a sweep."""
    cases, always = stops.all_cases(), {}
    for case in random.Random(0).sample(cases, len(cases)):
        always.setdefault((case.victim, case.action), case)
        if case.step in ("rebuild+1", "stage+1") and case.action == "stop":  # Half a model has been written.
            always.setdefault(case.mode, case)
    return [pytest.param(case, marks=() if case in always.values() else pytest.mark.sweep) for case in cases]


@pytest.mark.parametrize("case", _cases(), ids=str)
def test_a_signal_at_one_step_of_a_sync(server, trainer, healthy, case, record_property, request):
    record_property("leases", leases := stops.run(case, server, trainer, [healthy]) / LEASE)
    assert leases < 2 or not request.node.get_closest_marker("sweep")  # The others get slack, for a busy machine.


def test_a_step_that_takes_several_leases_is_no_failure(server):
    with qrefit.connect(server.url, lease_seconds=2) as link:
        strikes.arm(server.folder, "begin", rank=1, seconds=5)
        link.sync(refit.weights(1), version=1)
    assert strikes.struck(server.folder) and server.request() == 1


@pytest.mark.parametrize("skip", [None, 1, 2])
def test_ranks_go_on_by_themselves_and_no_buffer_is_filled_under_a_slow_one(server, healthy, monkeypatch, skip):
    rounds, exchange = [], Replica._exchange

    def counting(self, request, *payload):
        rounds.extend([request.number] if request.op == "round" and self.endpoint.name == server.url else [])
        return exchange(self, request, *payload)

    with qrefit.connect([server.url, healthy], transport="shm", bucket_bytes=100_000) as link:
        link.sync(refit.weights(0), version=0)
        monkeypatch.setattr(Replica, "_exchange", counting)
        if skip:
            strikes.arm(server.folder, "rebuild", skip=skip, rank=1, seconds=0.5)
        report = link.sync(refit.weights(1), version=1)
        announced = len(rounds)
        assert link.verify(refit.weights(1)) == []
    assert announced < len(rounds) - announced, "A verification announces each round."
    assert len(set(report.bytes_by_rank)) == 1 and server.request() == 1
    assert not skip or strikes.struck(server.folder)


@pytest.mark.parametrize("knows", [True, False], ids=["other layers", "done sooner"])
def test_ranks_that_need_different_rounds_do_not_go_on(monkeypatch, knows):
    """As in a pipeline. The one that is done would keep the trainer's buffers from the other."""
    asked, engine = [], refit.engine()
    host = engine._qrefit
    ranks = host.ranks

    def with_another_rank(message):
        [reply] = ranks(message | {"onward": False})
        asked.extend([message["onward"]] if message["op"] == "rebuild" else [])
        return [reply, reply | ({"layers": "others"} if knows else {"rounds": reply.get("rounds", 0) + 1})]

    monkeypatch.setattr(host, "ranks", with_another_rank)
    with serving(engine) as server, qrefit.connect(server.url, transport="shm", bucket_bytes=300_000) as link:
        link.sync(refit.weights(1))
    assert asked[0] != knows and len(asked) > 2 and not any(asked[1:])


@pytest.mark.parametrize("victim", [0, 1, "front"])
def test_every_call_to_a_stopped_engine_ends(server, healthy, victim):
    lease, pid = 1, server.front if victim == "front" else server.ranks[victim]
    model, weights = refit.tiny_model("qwen3_moe", 0), refit.weights(0)
    with qrefit.connect(healthy, lease_seconds=lease) as other, qrefit.connect(server.url, lease_seconds=lease) as link:
        link.sync(weights, version=0)
        calls = [
            lambda: qrefit.connect(server.url, lease_seconds=lease),
            lambda: other.add(server.url),
            lambda: link.verify(weights),
            lambda: link.check(model),
        ]
        os.kill(pid, signal.SIGSTOP)
        try:
            for call in calls:
                started = time.monotonic()
                with pytest.raises(qrefit.SyncError, match=rf"rank {victim} .* stopped for 1 s|not answered for 1 s"):
                    call()
                assert time.monotonic() - started < 2 * lease + SLACK
            link.close()
        finally:
            os.kill(pid, signal.SIGCONT)
        other.add(server.url)
        other.sync(weights, version=2)
    assert server.request() == 2


def _slowly():
    time.sleep(1)
    return {"done": True}


@pytest.mark.parametrize("title", ["sleep", "sglang::"])
def test_only_a_stopped_process_of_the_engine_fails_a_step(title):
    """The front end of an `sglang.Engine` is the trainer, whose other children are its own affair."""
    with subprocess.Popen(["sleep", "60"]) as child:
        try:
            child.send_signal(signal.SIGSTOP)
            supervisor = Supervisor(title=title)
            supervisor.meet([{"pid": 1, "host": "another", "id": ""}], lambda step: [{"address": None}])
            with pytest.raises(qrefit.SyncError, match="stopped") if title == "sleep" else contextlib.nullcontext():
                assert supervisor.run(_slowly, lease=0.1, limit=60) == {"done": True}
        finally:
            child.kill()


def test_a_resume_that_fails_is_an_error_and_blocks_the_engine(server):
    with qrefit.connect(server.url) as link:
        strikes.arm(server.folder, "proceed", rank=1, error="injected")
        with pytest.raises(qrefit.SyncError, match=r"could not resume.*injected.*blocked") as error:
            link.sync(refit.weights(1), version=1)
        assert [(each.state, each.version) for each in error.value.engines] == [("blocked", None)]
        with pytest.raises(qrefit.EngineBlocked, match="could not resume"):
            server.request()
        link.sync(refit.weights(0), version=2)
    assert server.request() == 2
