"""A client that knows only docs/wire.md syncs a real engine, and qrefit's own `verify` judges the result."""

import contextlib
import multiprocessing

import pytest

import qrefit
from tests import http_engine, refit, stops

pytest.importorskip("torchao")  # The client quantizes with it.
from tests.transport.client import Client, Refused


@pytest.fixture
def url():
    with http_engine.serving(refit.engine()) as server:
        yield server.url


@pytest.fixture(scope="module")
def other_process():
    ours, theirs = multiprocessing.Pipe()
    process = stops.forks().Process(target=http_engine.serve, args=(theirs, 0), daemon=True)
    process.start()
    theirs.close()
    yield ours.recv()
    process.kill()
    process.join()


def connect(url, **options):
    return contextlib.closing(Client(url, **options))


def differing(url, weights):
    with qrefit.connect(url) as link:
        return link.verify(weights)


def sync_and_judge(client, url, weights, **options):
    assert differing(url, weights) != []
    reply = client.sync(weights, **options)
    assert differing(url, weights) == []
    return reply


def bytes_taken(client):
    return sum(sum(reply["bytes"]) for reply in client.replies["round"])


def nudged(weights):
    """One expert differs, far enough into its parcel that the delta has a long gap. Other parcels do not differ."""
    expert = weights[refit.EXPERT].clone()
    expert[-1] *= -1
    return {**weights, refit.EXPERT: expert}


def test_a_plain_sync_over_http_and_a_second_on_attached_lanes(url):
    with connect(url) as client:
        assert sync_and_judge(client, url, refit.weights(1))["committed"] == 1
        assert client.sync(refit.weights(2))["committed"] == 2
        assert client.replies["begin"][0]["attached"]
        assert "open" not in client.replies
        assert differing(url, refit.weights(2)) == []


def test_the_mx_formats():
    engine = qrefit.EmbeddedEngine(refit._folder(0).name, qrefit.Recipe(linear="mxfp8", moe="mxfp4"), device="cpu")
    with http_engine.serving(engine) as server, connect(server.url, sources=2, axis=2) as client:
        sync_and_judge(client, server.url, refit.weights(1))


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["members", "rows", "columns"])
def test_two_sources_split_each_entry(url, axis):
    with connect(url, sources=2, axis=axis) as client:
        sync_and_judge(client, url, refit.weights(1))


def test_an_abort_leaves_the_old_version(url):
    with connect(url) as client:
        reply = client.sync(refit.weights(1), abort_after=3)
        assert "error" in reply
        assert (reply["state"], reply["version"]) == ("serving", 0)
        assert differing(url, refit.weights(0)) == []
        assert sync_and_judge(client, url, refit.weights(1))["committed"] == 1


def test_a_verification_changes_nothing(url):
    with connect(url) as client:
        assert client.sync(refit.weights(1), verify=True)["differing"] == differing(url, refit.weights(1)) != []
        assert client.sync(refit.weights(0), verify=True)["differing"] == []


def stage_and_send_a_delta(client, url):
    sync_and_judge(client, url, refit.weights(1), staged=True)
    whole = bytes_taken(client)
    sync_and_judge(client, url, nudged(refit.weights(1)), staged=True)
    assert bytes_taken(client) < whole / 100


def test_a_staged_sync_and_then_a_delta(url):
    with connect(url, sources=2) as client:
        stage_and_send_a_delta(client, url)


@pytest.mark.parametrize("kind", ["shm", "gloo"])
def test_pulled_lanes(other_process, kind):
    with connect(other_process, kind=kind, sources=2) as client:
        sync_and_judge(client, other_process, refit.weights(2))
        assert sorted(client.replies["open"][0]["ranks"][0]["lanes"]) == [[0, kind], [1, kind]]
        client.sync(refit.weights(0))
        assert client.replies["begin"][0]["attached"]
        assert differing(other_process, refit.weights(0)) == []
        stage_and_send_a_delta(client, other_process)


def test_a_lane_that_cannot_open_is_listed_as_failed(other_process):
    with connect(other_process, kind="nccl") as client:
        with pytest.raises(Refused, match="GPU"):
            client.sync(refit.weights(1))
        assert client.replies["open"][0]["ranks"][0]["lanes"] == []
        assert client.replies["abort"][0]["state"] == "serving"


def test_a_staged_sync_finds_the_layer_that_changed_whatever_the_order_of_its_runs():
    class Backwards(Client):
        def _pack(self, weights):
            return {key: (runs[::-1], data) for key, (runs, data) in super()._pack(weights).items()}

    weights, name = dict(refit.weights(0)), "model.layers.1.self_attn.k_norm.weight"
    with http_engine.serving(refit.engine()) as server, contextlib.closing(Backwards(server.url)) as client:
        client.sync(weights, staged=True)
        weights[name] = 2 * weights[name]
        client.sync(weights, staged=True)
        assert differing(server.url, weights) == []
