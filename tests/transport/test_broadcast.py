"""Several engines, each in a process of its own, over Gloo."""

import signal
import time

import pytest
import torch

import qrefit
from qrefit import _kernels
from qrefit._transport import broadcast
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


@pytest.mark.parametrize("victim", [0, 2])
def test_a_replica_is_killed_in_mid_sync_and_comes_back(start, monkeypatch, victim):
    processes, urls = zip(*(start() for _ in range(3)), strict=True)
    sends, launches, send, quantize = [], [], broadcast.Root.send, _kernels.quantize_into
    monkeypatch.setattr(_kernels, "quantize_into", lambda *args: (launches.append(1), quantize(*args)))

    def counting(root, bucket):
        sends.append(len(bucket))
        if len(sends) == kill_at:
            time.sleep(0.2)  # By now it waits in the broadcast.
            processes[victim].kill()
            processes[victim].join()
        send(root, bucket)

    monkeypatch.setattr(broadcast.Root, "send", counting)
    with qrefit.connect(list(urls), transport="broadcast", bucket_bytes=300_000, lease_seconds=20) as link:
        kill_at = None
        report = link.sync(refit.weights(1))
        assert report.transport == "broadcast" and sum(sends) == report.bytes_sent and len(launches) <= 2 * len(sends)
        assert all(holds(url, 1) for url in urls)

        kill_at = len(sends) + 3
        with pytest.raises(
            qrefit.SyncError, match=rf"Engine {victim} \({urls[victim]}\).*other engines serve version 2"
        ):
            link.sync(refit.weights(0))
        assert processes[victim].exitcode == -signal.SIGKILL
        assert all(holds(url, 0) for url in urls if url != urls[victim])

        start(int(urls[victim].rpartition(":")[2]))
        late = start()[1]
        link.add(late)
        assert link.sync(refit.weights(1)).version == 3
        assert all(holds(url, 1) for url in (*urls, late))

        link.remove(late)
        link.sync(refit.weights(0))
        assert holds(late, 1) and holds(urls[victim], 0)


def test_the_store_listens_where_remote_engines_reach_it_whichever_comes_first(monkeypatch):
    class Listening(Exception):
        pass

    def listen(address, family):
        raise Listening(address[0])

    monkeypatch.setattr(broadcast, "_address_towards", {"localhost": "127.0.0.1", "far": "192.0.2.7"}.get)
    monkeypatch.setattr(broadcast.socket, "create_server", listen)
    with pytest.raises(Listening, match=r"192\.0\.2\.7"):
        broadcast.Root(["localhost", "far"], torch.empty(1), 3, 1)
