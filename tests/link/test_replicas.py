"""Several engines, each in a process of its own, which relay to each other."""

import os
import signal
import time

import pytest

import qrefit
from qrefit import _kernels
from qrefit._link import outlet
from qrefit._link.outlet import Outlet
from tests import http_engine, refit, stops


@pytest.fixture(scope="module")
def start():
    context, processes = stops.forks(), []

    def start(port=0):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=http_engine.serve, args=(theirs, port), daemon=True))
        processes[-1].start()
        theirs.close()
        return processes[-1], ours.recv()

    yield start
    for process in processes:
        process.kill()
        process.join()


def holds(url, seed):
    with qrefit.connect(url) as link:
        return link.verify(refit.weights(seed)) == []


def count_cuts(monkeypatch):
    """The size of each parcel that the trainer itself sends."""
    sizes, cut = [], outlet.cut

    def counting(*arguments):
        sizes.append(len((parcel := cut(*arguments)).data))
        return parcel

    monkeypatch.setattr(outlet, "cut", counting)
    return sizes


def strike_before_round(patch, number, process, signal_number):
    offer = Outlet.offer_bucket

    def striking(self, attempt, at, *arguments):
        if at == number:
            time.sleep(0.2)  # By now it waits for this round.
            os.kill(process.pid, signal_number)
        offer(self, attempt, at, *arguments)

    patch.setattr(Outlet, "offer_bucket", striking)


@pytest.mark.parametrize(("victim", "transport"), [(0, "broadcast"), (2, "broadcast"), (1, "nixl")])
def test_a_replica_is_killed_in_mid_sync_and_comes_back(start, monkeypatch, victim, transport):
    processes, urls = zip(*(start() for _ in range(3)), strict=True)
    sent, launches, quantize = count_cuts(monkeypatch), [], _kernels.quantize_into
    monkeypatch.setattr(_kernels, "quantize_into", lambda *args: (launches.append(1), quantize(*args)))
    with qrefit.connect(list(urls), transport=transport, bucket_bytes=300_000, lease_seconds=20) as link:
        report = link.sync(refit.weights(1))
        assert report.transport == transport and sum(sent) == report.bytes_sent and len(launches) <= 2 * len(sent)
        assert report.bytes_by_rank == (report.bytes_sent,) * 3 and all(holds(url, 1) for url in urls)

        failure = rf"Engine {victim} \({urls[victim]}\).*other engines serve version 2"
        with monkeypatch.context() as patch, pytest.raises(qrefit.SyncError, match=failure):
            strike_before_round(patch, 3, processes[victim], signal.SIGKILL)
            link.sync(refit.weights(0))
        processes[victim].join()
        assert all(holds(url, 0) for url in urls if url != urls[victim])

        start(int(urls[victim].rpartition(":")[2]))
        late = start()[1]
        link.add(late)
        sent.clear()
        report = link.sync(refit.weights(1))
        assert report.version == 3 and sum(sent) == report.bytes_sent
        assert all(holds(url, 1) for url in (*urls, late))

        link.remove(late)
        link.sync(refit.weights(0))
        assert holds(late, 1) and holds(urls[victim], 0)


def test_a_replica_whose_relay_has_stopped_gets_its_weights_from_the_trainer(start, monkeypatch):
    (stopped, first), (_, second) = start(), start()
    with qrefit.connect([first, second], transport="broadcast", bucket_bytes=300_000, lease_seconds=2) as link:
        link.sync(refit.weights(0))
        with monkeypatch.context() as patch, pytest.raises(qrefit.SyncError, match="other engines serve version 2"):
            strike_before_round(patch, 3, stopped, signal.SIGSTOP)
            link.sync(refit.weights(1))
        os.kill(stopped.pid, signal.SIGCONT)
        assert holds(second, 1)
        link.sync(refit.weights(1))
    assert holds(first, 1)


def test_deltas_are_relayed_among_the_replicas_that_have_their_base(start):
    urls = [start()[1] for _ in range(3)]
    with qrefit.connect(urls[:2], transport="broadcast", bucket_bytes=300_000, delta=True) as link:
        whole = link.sync(refit.weights(1)).bytes_sent
        link.add(urls[2])
        first, second, late = link.sync(refit.weights(1)).bytes_by_rank
        assert first == second < whole / 100 and late == whole
        assert min(link.sync(refit.weights(0)).bytes_by_rank) > whole / 2
    assert all(holds(url, 0) for url in urls)
