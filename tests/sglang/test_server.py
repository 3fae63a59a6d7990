"""`qrefit serve` against stock servers that cold-loaded the same weights. 1.0.1 has MXFP4 experts, and 0.5.12 BF16."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests
import torch
from prometheus_client.parser import text_string_to_metric_families

import qrefit
from qrefit._transport import wire
from qrefit._weights import Checkpoint
from tests import stops
from tests.sglang import servers
from tests.sglang.faults import qrefit_test_strikes as strikes
from tests.sglang.harness import OLD
from tests.sglang.servers import KEY

RECIPE = qrefit.Recipe(moe=None if OLD else "mxfp4")
LONG = 150


@pytest.fixture(scope="module")
def folders(checkpoints):
    return checkpoints("qwen3_moe")


@pytest.fixture(scope="module")
def weights(folders):
    return [dict(Checkpoint(folder).items()) for folder in folders]


@pytest.fixture(scope="module")
def started(folders, tmp_path_factory):
    """The server, and the logprobs of stock cold loads of A and B."""
    root, cold = tmp_path_factory.mktemp("servers"), []
    options = [] if OLD else ["--moe", "mxfp4"]
    with servers.running(
        servers.qrefit_serve(folders[0], *options), root, enable_metrics=True, log_level="info"
    ) as server:
        for name, folder in zip("ab", folders, strict=True):
            qrefit.save(folder, RECIPE, root / name, dialect="sglang")
            with servers.running(servers.stock_serve(root / name), root / name) as stock:
                cold.append(stock.wait().logprobs())
                with pytest.raises(qrefit.SyncError, match="does not answer as a qrefit engine"):
                    qrefit.connect(stock.url, api_key=KEY)
        assert server.wait().logprobs() == cold[0] != cold[1] and server.version() == "0"
        yield server, cold


@pytest.fixture
def cold(started):
    return started[1]


@pytest.fixture
def server(started, weights):
    """Serving A as version 0."""
    with qrefit.connect(started[0].url, api_key=KEY) as link:
        link.sync(weights[0], version=0)
    return started[0]


def connect(server, **options):
    return qrefit.connect(server.url, RECIPE, api_key=KEY, **options)


@pytest.mark.parametrize(("transport", "used"), [("auto", "shm"), ("bytes", "bytes"), ("broadcast", "broadcast")])
def test_there_and_back_equals_cold_loads(server, cold, weights, transport, used):
    with connect(server, transport=transport, bucket_bytes=300_000) as link:
        before = link._census()
        for version, which in enumerate((1, 0), 1):
            report = link.sync(weights[which])
            assert (report.version, report.transport, server.version()) == (version, used, str(version))
            assert server.logprobs() == cold[which]
            assert link.verify(weights[which]) == [] != link.verify(weights[1 - which])
        assert link._census() == before


def test_a_request_whose_grammar_is_compiling_does_not_fail_the_vote(server, weights):
    compiling, sampling = server.folder / "grammar", {"regex": "a+", "max_new_tokens": 1}
    with connect(server, in_flight="continue") as link, ThreadPoolExecutor(1) as pool:
        with server.fault("grammar"):
            request = pool.submit(server.generate, sampling_params=sampling)
            while not compiling.read_text():
                assert not request.done(), request.result().text
                time.sleep(0.02)
            assert link.sync(weights[1]).version == 1 and not request.done()
        assert "compiled to the end" in request.result().text


def test_metrics_and_the_log_tell_of_each_sync(server, weights):
    def metrics():
        families = text_string_to_metric_families(requests.get(f"{server.url}/metrics", timeout=60).text)
        samples = (sample for family in families for sample in family.samples if sample.name.startswith("qrefit_"))
        return {" ".join([each.name.removeprefix("qrefit_"), *each.labels.values()]): each.value for each in samples}

    before = metrics()
    with connect(server, bucket_bytes=300_000) as link:
        report = link.sync(weights[1], version=41)
        with server.fault("rank-0"), pytest.raises(qrefit.SyncError):
            link.sync(weights[0])
        assert "injected" in link.status()[0].last_error.message
    after = metrics()
    grown = {name: value - before[name] for name, value in after.items()}
    assert [after[name] for name in ("version", "state serving", "state updating", "state blocked")] == [41, 1, 0, 0]
    assert [grown[f"{name}_total"] for name in ("syncs", "failures", "rollbacks")] == [1, 1, 1]
    assert grown["pause_seconds_count"] == 2 and grown["pause_seconds_sum"] > report.pause_seconds
    assert report.bytes_sent <= grown["received_bytes_total"] < 2 * report.bytes_sent
    commit, rollback = (line for line in server.log.read_text().splitlines() if "version 41:" in line)
    assert "qrefit committed" in commit and "rolled back" in rollback and "injected" in rollback


def test_layers_are_rehearsed_once_and_before_the_server_is_up(server):
    starting, _, serving = server.log.read_text().partition("Uvicorn running")
    assert starting.count("qrefit rehearsed") == 1
    assert "qrefit committed" in serving and "rehearse" not in serving


def test_the_prefix_cache_is_flushed(server, weights):
    def cached():
        return server.generate().json()["meta_info"]["cached_tokens"]

    cached()
    assert cached() > 0
    with connect(server) as link:
        link.sync(weights[1])
    assert cached() == 0


def test_requests_during_syncs_each_match_one_version(server, cold, weights):
    over, seen = threading.Event(), []

    def client():
        while not over.is_set():
            reply = server.generate(logprob_start_len=0).json()["meta_info"]
            values = [entry[0] for entry in reply["input_token_logprobs"][1:] + reply["output_token_logprobs"]]
            seen.append((int(reply["weight_version"]), values))

    with ThreadPoolExecutor(3) as pool, connect(server, bucket_bytes=300_000) as link:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            for version in range(1, 9):
                count = len(seen)
                link.sync(weights[version % 2])
                while len(seen) < count + 5 and not any(each.done() for each in clients):
                    time.sleep(0.01)
        finally:
            over.set()
        for each in clients:
            each.result()
    assert len({version for version, _ in seen}) >= 8
    for version, values in seen:
        # Batches round differently, by far less than the versions differ. The prompt's tokens are the same in both.
        size = len(servers.PROMPT) - 1
        assert values[:size] == pytest.approx(cold[version % 2][:size], abs=0.02)
        assert values[:size] != pytest.approx(cold[1 - version % 2][:size], abs=0.1)


def stream(server):
    """Starts a long request, and returns once its first token has come: an iterator over the later chunks."""
    sampling = {"temperature": 0, "max_new_tokens": LONG, "ignore_eos": True}
    body = {"input_ids": servers.PROMPT, "sampling_params": sampling, "stream": True}
    lines = requests.post(f"{server.url}/generate", json=body, stream=True, timeout=300).iter_lines(chunk_size=None)
    chunks = (json.loads(line[5:]) for line in lines if line.startswith(b"data: {"))
    next(chunks)
    return chunks


@pytest.mark.parametrize("in_flight", ["drain", "abort", "continue"])
def test_requests_in_flight(server, cold, weights, in_flight):
    with connect(server, in_flight=in_flight) as link:
        link.sync(weights[0], version=0)
        chunks = stream(server)
        link.sync(weights[1])
    last = list(chunks)[-1]["meta_info"]
    assert last["finish_reason"]["type"] == ("abort" if in_flight == "abort" else "length")
    assert last["weight_version"] == ("1" if in_flight == "continue" else "0")
    assert server.logprobs() == cold[1]


@contextlib.contextmanager
def unread_stream(server):
    """A client that reads the start of far more than the sockets can hold, and then nothing. Yields the response."""
    sampling = {"temperature": 0, "max_new_tokens": LONG, "ignore_eos": True}
    body = {"input_ids": servers.PROMPT, "sampling_params": sampling, "stream": True}
    body |= {"return_logprob": True, "top_logprobs_num": 200, "logprob_start_len": 0}
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.request("POST", "/generate", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        response.readline()
        yield response


@pytest.mark.parametrize("in_flight", ["drain", "abort"])
def test_a_client_that_stops_reading_does_not_hold_up_a_sync(server, cold, weights, in_flight):
    with connect(server, in_flight=in_flight, drain_seconds=60) as link, unread_stream(server) as response:
        if in_flight == "abort":
            server.logprobs(LONG // 2)  # By its end the stream's buffers are full.
        link.sync(weights[1])
        assert server.logprobs() == cold[1]
        last = json.loads([line for line in response if line.startswith(b"data: {")][-1][5:])["meta_info"]
    assert last["weight_version"] == "0"
    assert in_flight == "abort" or last["completion_tokens"] == LONG


def test_a_drain_that_takes_too_long_fails_and_serving_goes_on(server, cold, weights):
    with connect(server, drain_seconds=0.01) as link:
        link.sync(weights[0], version=0)
        chunks = stream(server)
        with pytest.raises(qrefit.SyncError, match=r"drain_seconds=0\.01.*still serves version 0"):
            link.sync(weights[1])
    assert list(chunks)[-1]["meta_info"]["completion_tokens"] == LONG and server.logprobs() == cold[0]


def test_a_resume_that_fails_is_an_error_and_requests_are_refused(server, cold, weights):
    with connect(server) as link:
        strikes.arm(server.folder, "proceed", error="injected")
        with pytest.raises(qrefit.SyncError, match=r"could not resume: injected.*blocked"):
            link.sync(weights[1])
        assert "could not resume" in server.generate().text
        link.sync(weights[1])
    assert server.logprobs() == cold[1]


@pytest.fixture(scope="module")
def trainer():
    with contextlib.closing(stops.Trainer()) as trainer:
        yield trainer


ALWAYS = [
    ("rank", "stop", "rebuild+1", "shm"),
    ("front", "stop", "vote", "shm"),
    ("trainer", "kill", "rebuild+1", "shm"),
]
SURVIVABLE = [case for case in stops.all_cases(["shm"]) if case.action != "kill" or case.victim == "trainer"]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in ALWAYS else pytest.mark.sweep) for case in SURVIVABLE], ids=str
)
def test_a_signal_at_one_step_of_a_sync(server, folders, cold, trainer, case):
    stops.run(case, servers.Target(server, folders, cold), trainer)


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_a_users_pause_outlasts_a_sync(server, cold, weights, mode):
    server.post("/pause_generation", mode=mode).raise_for_status()
    with ThreadPoolExecutor(1) as pool, connect(server) as link:
        waiting = pool.submit(server.logprobs)
        link.sync(weights[1])
        time.sleep(0.5)
        early = waiting.done()
        server.post("/continue_generation").raise_for_status()
        assert waiting.result() == cold[1] and not early


def test_requests_that_a_user_holds_cannot_drain(server, weights):
    chunks = stream(server)
    server.post("/pause_generation", mode="in_place").raise_for_status()
    try:
        with connect(server) as link, pytest.raises(qrefit.SyncError, match=r"cannot drain.*still serves version 0"):
            link.sync(weights[1])
        with connect(server, in_flight="continue") as link:
            link.sync(weights[1])
    finally:
        server.post("/continue_generation").raise_for_status()
    assert list(chunks)[-1]["meta_info"]["completion_tokens"] == LONG


def test_a_fault_in_the_engine_is_rolled_back(server, cold, weights):
    with connect(server) as link, server.fault("rank-0"):  # noqa: SIM117
        with pytest.raises(qrefit.SyncError, match=r"model\.layers\.1.*injected.*still serves version 0"):
            link.sync(weights[1])
    assert server.logprobs() == cold[0] and server.version() == "0"


def test_a_blocked_engine_answers_with_an_error_until_a_sync_succeeds(server, cold, weights):
    with connect(server, on_failure="block", in_flight="continue") as link:
        link.sync(weights[0])
        chunks = stream(server)
        with server.fault("rank-0"), pytest.raises(qrefit.SyncError, match="blocked"):
            link.sync(weights[1])
        assert list(chunks)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
        reply = server.generate()
        assert not reply.ok and "until a sync succeeds" in reply.text
        link.sync(weights[1])
    assert server.logprobs() == cold[1]


def test_after_a_sleep_one_sync_equals_a_cold_load(server, cold, weights):
    with connect(server) as link:
        before = link._census()
        server.post("/release_memory_occupation").raise_for_status()
        assert link._census() != before and not server.generate().ok
        with pytest.raises(qrefit.SyncError, match="released"):
            link.sync(weights[1])
        server.post("/resume_memory_occupation", tags=["weights"]).raise_for_status()
        assert not server.generate().ok
        link.sync(weights[0])
        server.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"]).raise_for_status()
        assert link._census() == before and server.logprobs() == cold[0]


@pytest.mark.skipif(OLD, reason="0.5.12 ends on a release while requests wait")
def test_requests_held_over_a_sleep_do_not_go_on_under_wiped_weights(server):
    chunks = stream(server)
    server.post("/pause_generation", mode="retract").raise_for_status()
    for route in ("/release_memory_occupation", "/resume_memory_occupation", "/continue_generation"):
        server.post(route).raise_for_status()
    assert list(chunks)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_request_that_comes_in_a_users_pause_waits_out_a_sleep_and_a_sync(server, cold, weights):
    with ThreadPoolExecutor(1) as pool, connect(server) as link:
        server.post("/pause_generation", mode="abort").raise_for_status()
        server.post("/release_memory_occupation").raise_for_status()
        waiting = pool.submit(server.logprobs)
        time.sleep(1)
        server.post("/resume_memory_occupation").raise_for_status()
        link.sync(weights[1])
        server.post("/continue_generation").raise_for_status()
    assert waiting.result() == cold[1]


def test_deltas_roll_back_and_wake_the_engine_without_a_trainer(server, cold, weights):
    name = "model.layers.1.mlp.experts.1.up_proj.weight"
    nudged = weights[1] | {name: torch.cat([-weights[1][name][:1], weights[1][name][1:]])}
    with connect(server, delta=True, transport="bytes") as link:
        full, before = link.sync_async(nudged).result(), link._census()
        assert link.sync(weights[1]).bytes_sent < full.bytes_sent / 100
        assert link._census() != before and server.logprobs() == cold[1]
        with server.fault("rank-0"), pytest.raises(qrefit.SyncError, match="still serves version 2"):
            link.sync(nudged)
        assert link.verify(weights[1]) == []
    server.post("/release_memory_occupation").raise_for_status()
    server.post("/resume_memory_occupation").raise_for_status()
    assert server.logprobs() == cold[1] and server.version() == "2"


def test_stock_updates_are_refused_and_the_server_lives(server, cold, folders):
    for reply in (
        server.post("/update_weights_from_disk", model_path=str(folders[1])),
        server.post("/update_weights_from_tensor", serialized_named_tensors=["AAAA"]),
    ):
        assert not reply.ok and "qrefit.connect" in reply.text
    reply = server.post("/weights_checker", action="reset_tensors")
    assert not reply.ok and "link.verify" in reply.text
    storage, key = {"hicache_storage_backend": "file"}, {"Authorization": f"Bearer {KEY}"}
    assert "cannot flush" in requests.put(f"{server.url}/hicache/storage-backend", json=storage, headers=key).text
    assert server.logprobs() == cold[0]


def test_the_route_needs_the_admin_key(server):
    for key in (None, "another"):
        with pytest.raises(qrefit.SyncError, match="admin key"):
            qrefit.connect(server.url, api_key=key)
    headers = {"Authorization": f"Bearer {KEY}", "Origin": "http://127.0.0.1"}
    assert requests.post(f"{server.url}/qrefit", wire.frame({"op": "hello"}, b""), headers=headers).status_code == 403


def test_a_body_beyond_the_manifests_size_is_refused_before_it_is_read(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    head = wire._HEADER.pack(b"QRFT", wire.VERSION, 2, 1 << 40, 0)
    connection.request("POST", "/qrefit", head, {"Authorization": f"Bearer {KEY}", "Content-Length": str(1 << 40)})
    assert b"larger than this model can need" in connection.getresponse().read()


def test_many_syncs_leave_memory_and_handles_flat(server, weights):
    def usage_after(syncs):
        for step in range(syncs):
            with connect(server) as link:
                link.sync(weights[step % 2])
        with connect(server) as link:
            return link._usage()[0]

    before, after = usage_after(5), usage_after(40)
    assert after["open_files"] <= before["open_files"] and after["rss_bytes"] < before["rss_bytes"] + (30 << 20)


@pytest.mark.sweep
def test_push_and_verify_from_a_shell(server, cold, folders):
    def run(command):
        main = "from qrefit._cli import main; main()"
        arguments = [sys.executable, "-c", main, command, folders[1], server.url, "--api-key", KEY]
        return subprocess.run(arguments, capture_output=True).returncode

    assert [run("verify"), run("push"), run("verify")] == [1, 0, 0]
    assert server.logprobs() == cold[1]


def test_buckets_over_http_reach_the_ranks_through_shared_memory(server, cold, weights):
    def mapped():
        ranks = [each for each in psutil.Process(server.process.pid).children() if "sched" in each.cmdline()[0]]
        return [each.path for each in ranks[0].memory_maps() if each.path.startswith("/memfd:qrefit")]

    with qrefit.connect(server.url, api_key=KEY, transport="bytes", bucket_bytes=300_000) as link:
        link.sync(weights[1])
        assert server.logprobs() == cold[1]
        # A request that breaks off, or is longer than it says, must give the buffer back.
        head = wire.frame({"op": "hello"}, bytes(200_000))
        for body, claimed in ((head + bytes(1000), len(head) + 200_000), (head + bytes(200_001), len(head) + 200_001)):
            with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
                connection.request(
                    "POST", "/qrefit", body, {"Authorization": f"Bearer {KEY}", "Content-Length": claimed}
                )
                assert len(body) < claimed or b"not as long" in connection.getresponse().read()
        assert link.sync(weights[0]).transport == "bytes" and mapped()
    assert server.logprobs() == cold[0]
