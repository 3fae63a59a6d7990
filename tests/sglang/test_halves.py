"""Prefill and decode in two real servers behind the real router, with NIXL between them."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

import qrefit
from qrefit._transaction import messages as m
from qrefit._weights import Checkpoint
from tests.sglang import servers
from tests.sglang.harness import OLD
from tests.sglang.test_router import router, until, worker

pytestmark = pytest.mark.skipif(OLD, reason="only the new release's environment has the router")

LOOPBACK = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
SAMPLING = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


class Pair:
    def __init__(self, url, prefill, decode, port, folders):
        self.url, self.prefill, self.decode, self.port = url, prefill, decode, port
        self.weights = [dict(Checkpoint(folder).items()) for folder in folders]
        self._references = [qrefit.EmbeddedEngine(folder, qrefit.Recipe(), device="cpu") for folder in folders]
        self._scoring = threading.Lock()

    def connect(self, **options):
        return qrefit.connect(self.url, api_key=servers.KEY, bucket_bytes=300_000, **options)

    def generate(self):
        body = {"input_ids": servers.PROMPT, "sampling_params": SAMPLING, "return_logprob": True}
        return requests.post(f"{self.url}/generate", json=body, timeout=120)

    def version(self):
        """Of one request. Its first token is prefill's, and the others are decoded from prefill's keys and values."""
        reply = self.generate()
        assert reply.ok, reply.text
        info = reply.json()["meta_info"]
        values, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
        version = int(info["weight_version"])
        with self._scoring:
            expected = [each.logprobs([[*servers.PROMPT, *tokens]])[0][-6:].tolist() for each in self._references]
        assert list(values) == pytest.approx(expected[version % 2], abs=0.03)
        assert list(values) != pytest.approx(expected[1 - version % 2], abs=0.1)
        return version


@pytest.fixture(scope="module")
def pair(checkpoints, tmp_path_factory):
    folders, root, port = checkpoints("llama"), tmp_path_factory.mktemp("halves"), servers.free_port()
    flags = {"disaggregation_transfer_backend": "nixl", "disaggregation_bootstrap_port": port}
    flags["disaggregation_decode_retraction_backup"] = "cpu_tensor"  # By default it pins memory for a GPU.
    with contextlib.ExitStack() as stack:
        prefill, decode = (
            stack.enter_context(worker(folders[0], root / role, LOOPBACK, disaggregation_mode=role, **flags))
            for role in ("prefill", "decode")
        )
        urls = [prefill.wait().url, decode.wait().url]
        listing = ["--pd-disaggregation", "--prefill", urls[0], str(port), "--decode", urls[1]]
        url = stack.enter_context(router(root / "router.log", urls, "--disable-circuit-breaker", listing=listing))
        yield Pair(url, prefill, decode, port, folders)


@pytest.mark.parametrize("options", [{}, {"delta": True}], ids=str)
def test_no_request_is_prefilled_under_one_version_and_decoded_under_another(pair, options):
    def four_versions():
        seen = set()
        while len(seen) < 4:
            seen.add(pair.version())

    with pair.connect(**options) as link, ThreadPoolExecutor(4) as pool:
        for version in (2, 3, 4):
            link.sync(pair.weights[version % 2], version=version)
            assert pair.version() == version and link.verify(pair.weights[version % 2]) == []
        clients = [pool.submit(four_versions) for _ in range(4)]
        while not all(client.done() for client in clients):
            version += 1
            link.sync(pair.weights[version % 2], version=version)
        for client in clients:
            client.result()


def test_a_request_that_only_one_side_has_let_in_is_not_stranded(pair):
    body = {"bootstrap_host": "127.0.0.1", "bootstrap_port": pair.port, "bootstrap_room": 77}
    with pair.connect() as link, ThreadPoolExecutor(2) as pool:
        link.sync(pair.weights[0], version=0)
        for first, second in ((pair.prefill, pair.decode), (pair.decode, pair.prefill)):
            body["bootstrap_room"] += 1
            gates, version = [], link.version
            for replica in link._replicas:
                replica.post = _noting(gates, type(replica).post.__get__(replica))
            early = pool.submit(first.generate, **body)
            until(lambda first=first: _load(first))
            syncing = pool.submit(link.sync, pair.weights[1 - version % 2])
            until(lambda gates=gates: len(gates) > 2)
            replies = [second.generate(**body), early.result()]
            assert [reply.json()["meta_info"]["weight_version"] for reply in replies] == [str(version)] * 2
            assert syncing.result().version == version + 1 == pair.version()


def _noting(gates, post):
    def noted(request, *rest):
        gates.extend([request] if isinstance(request, m.Gate) else [])
        return post(request, *rest)

    return noted


def _load(server):
    return requests.get(f"{server.url}/v1/loads", timeout=60).json()["loads"][0]["num_waiting_reqs"]


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_fault_on_one_side_leaves_both_on_the_old_version(pair, side):
    with pair.connect(staged=side == "decode") as link:
        link.sync(pair.weights[0], version=0)
        with getattr(pair, side).fault("rank-0"), pytest.raises(qrefit.SyncError, match="only together") as caught:
            link.sync(pair.weights[1])
        assert [(each.state, each.version) for each in caught.value.engines] == [("serving", 0)] * 2
        assert pair.version() == 0 and link.verify(pair.weights[0]) == []


def test_a_side_that_misses_the_verdict_stops_serving(pair):
    with pair.connect(lease_seconds=2) as link:
        link.sync(pair.weights[0], version=0)
        [decode] = (replica for replica in link._replicas if replica.engine == pair.decode.url)
        call = decode.endpoint.call

        def losing_the_commit(message, *rest, **options):
            if message["op"] == "commit":
                raise ConnectionResetError
            return call(message, *rest, **options)

        decode.endpoint.call = losing_the_commit
        with pytest.raises(qrefit.SyncError, match=r"is blocked.*other engines serve version 1"):
            link.sync(pair.weights[1])
        del decode.endpoint.call
        assert "other half may have committed" in pair.decode.generate().text
        link.sync(pair.weights[0], version=2)
        assert pair.version() == 2


def test_what_cannot_be_whole_is_refused(pair):
    alone = qrefit.connect(pair.decode.url, api_key=servers.KEY)
    with alone, pytest.raises(qrefit.SyncError, match="no prefill engine is given"):
        alone.sync(pair.weights[0])
    with pair.connect(in_flight="continue") as link, pytest.raises(qrefit.SyncError, match="'drain' or 'abort'"):
        link.sync(pair.weights[0])
