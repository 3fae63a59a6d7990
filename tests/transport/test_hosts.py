"""Syncs between hosts, which are network namespaces. Without root they are skipped."""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import socket
import subprocess
import time
import warnings
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import qrefit
from benchmarks.namespaces import Process, Unavailable, call, network
from qrefit._transport import groups
from qrefit._transport.depot import Depot
from qrefit._transport.lane import Lane
from qrefit._transport.threads import in_background
from qrefit._weights import Checkpoint
from tests import http_engine, rank_engine, refit, stops

PORT = 30000


class Engine:
    def __init__(self, checkpoint):
        server = ThreadingHTTPServer(("", PORT), http_engine.Handler)
        server.engine = qrefit.EmbeddedEngine(checkpoint, refit.RECIPE, device="cpu")
        server.damage, server.loses_reply = lambda body: body, lambda body: False
        in_background("server", server.serve_forever)

    def wait(self):
        pass

    def attach_late(self):
        """Each lane after the one from the trainer takes a second longer to open."""
        make, lanes = groups.new_backend, itertools.count()
        groups.new_backend = lambda *arguments: time.sleep(min(next(lanes), 1)) or make(*arguments)


def one_of_two_ranks(checkpoint, number, pipe):
    dist.init_process_group("gloo", init_method="tcp://first:20000", rank=number, world_size=2)
    rank = rank_engine._Rank(qrefit.EmbeddedEngine(checkpoint, refit.RECIPE, device="cpu")._receiver, lambda: None)
    while True:
        pipe.send(json.dumps(rank.handle(json.loads(pipe.recv()))))


def front_end(_, pipes, ready):
    asyncio.run(rank_engine._front(pipes, PORT, ready))


class Trainer:
    def __init__(self, checkpoint):
        self.weights, self.warned = dict(Checkpoint(checkpoint).items()), []
        warnings.showwarning = lambda message, *_: self.warned.append(str(message))

    def name_self_loopback(self, folder):
        own = folder / socket.gethostname()
        lines = [line for line in Path("/etc/hosts").read_text().splitlines() if not line.endswith(own.name)]
        own.write_text("\n".join([*lines, f"127.0.1.1 {own.name}\n"]))
        subprocess.run(["mount", "--bind", own, "/etc/hosts"], check=True)  # Only this process sees it.

    def join(self, method, rank):
        dist.init_process_group("gloo", init_method=method, rank=rank, world_size=2)

    def connect(self, urls, options):
        self.link = qrefit.connect(urls, group=dist.group.WORLD, bucket_bytes=100_000, **options)

    def sync(self):
        return self.link.sync(self.weights), self.warned

    def verify(self):
        return self.link.verify(self.weights)


@pytest.fixture
def hosts():
    try:
        with network(["first", "second", "third"], 1000) as made:
            yield made
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.fixture
def start(hosts):
    """Engines start on other weights than trainers have."""
    with contextlib.ExitStack() as stack:
        yield lambda host, kind, *arguments: stack.enter_context(
            Process(stops.forks(), host, kind, refit._folder(int(kind is Trainer)).name, *arguments)
        )


def connected(start, hosts, **options):
    """A trainer on the first host, and an engine on each of the others."""
    trainer, engines = start(hosts[0], Trainer), [start(host, Engine) for host in hosts[1:]]
    call(engines, "wait")
    call([trainer], "connect", [f"http://{host.address}:{PORT}" for host in hosts[1:]], options)
    return trainer, engines


def test_blocked_ports_leave_http(hosts, start):
    with hosts[0].ignoring(hosts[1], PORT):
        trainer, _ = connected(start, hosts[:2], lease_seconds=4)
        [(report, warned)] = call([trainer], "sync")
        assert report.lanes == ({"bytes": (0,)},) and "weights go over HTTP" in warned[0]
        assert call([trainer], "verify") == [[]]


def test_uploads_reach_a_rank_on_the_front_ends_host_and_one_on_another(hosts, start):
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(3)), strict=True)
    for number in range(2):
        start(hosts[number], one_of_two_ranks, number, theirs[number])
    start(hosts[0], front_end, ours[:2], theirs[2])
    trainer = start(hosts[0], Trainer)
    assert ours[2].poll(stops.PATIENCE)
    call([trainer], "connect", ours[2].recv(), {"transport": "bytes"})
    [(report, _)] = call([trainer], "sync")
    assert report.lanes == ({"bytes": (0,)},) * 2 and call([trainer], "verify") == [[]]


def test_a_rank_gives_up_on_an_upload_that_never_comes():
    depot = Depot(lease=0.2)
    with contextlib.closing(depot.giver) as giver:
        lane, deadline = Lane(giver.address, ["local"], torch.device("cpu"), 0.2), time.monotonic() + 5
        with pytest.raises(OSError, match="overdue"):
            lane.take({"attempt": "a"}, lambda silent: silent > 0.2 or time.monotonic() > deadline)
        assert time.monotonic() < deadline


@pytest.mark.parametrize("staged", [False, True])
def test_a_replica_that_attaches_late_is_still_relayed_to(hosts, start, staged):
    trainer, engines = connected(start, hosts, transport="broadcast", staged=staged)
    call(engines[1:], "attach_late")
    [(report, _)] = call([trainer], "sync")
    assert hosts[0].counters()[1] < 1.5 * report.bytes_sent
    assert call([trainer], "verify") == [[]]


def test_a_staged_sync_is_relayed_between_replicas_that_have_different_images(hosts, start):
    trainer, _ = connected(start, hosts, transport="broadcast", staged=True)
    other = start(hosts[0], Trainer)
    call([other], "connect", f"http://{hosts[1].address}:{PORT}", {"transport": "broadcast", "staged": True})
    call([other], "sync")
    before = hosts[0].counters()[1]
    [(report, _)] = call([trainer], "sync")
    assert hosts[0].counters()[1] - before < 1.5 * report.bytes_sent
    assert call([trainer], "verify") == [[]]


@pytest.mark.parametrize("staged", [False, True])
def test_replicas_that_do_not_reach_each_other_wait_for_no_lease(hosts, start, staged):
    with hosts[2].without_route(hosts[1], PORT):
        trainer, _ = connected(start, hosts, transport="broadcast", staged=staged, lease_seconds=25)
        [(report, _)] = call([trainer], "sync")
        assert report.seconds < 20 and call([trainer], "verify") == [[]]


@pytest.mark.parametrize("store", ["tcp://first:20000", "file://{}/store"])
def test_an_engine_at_localhost_where_a_hosts_own_name_is_loopback(hosts, start, store, tmp_path):
    """Debian and Ubuntu set a host up so."""
    trainers, engine = [start(host, Trainer) for host in hosts[:2]], start(hosts[1], Engine)
    call(trainers, "name_self_loopback", tmp_path)
    call([engine], "wait")
    for rank, trainer in enumerate(trainers):
        trainer.start("join", store.format(tmp_path), rank)
    for trainer, url in zip(trainers, (None, f"http://127.0.0.1:{PORT}"), strict=True):
        trainer.result()
        trainer.start("connect", url, {"transport": "broadcast"})
    for trainer in trainers:
        trainer.result()
    report, _ = call(trainers, "sync")[0]
    assert report.lanes == ({"gloo": (0, 1)},) and call(trainers, "verify") == [[], []]
