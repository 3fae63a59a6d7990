"""`qrefit serve --engine vllm`, generating tokens with a dense MXFP8 model."""

import re
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import requests

import qrefit
from qrefit._transaction.messages import Score
from qrefit._weights import Checkpoint
from tests import contract
from tests.vllm import servers
from tests.vllm.forks import run
from tests.vllm.servers import KEY, PROMPT

RECIPE = qrefit.Recipe("mxfp8", activations=False)  # vLLM's kernel for a CPU leaves activations alone.


@pytest.fixture(scope="module")
def folders(checkpoints):
    return checkpoints("qwen3")


@pytest.fixture(scope="module")
def weights(folders):
    return [dict(Checkpoint(folder)) for folder in folders]


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    with servers.running(folders[0], ["--linear", "mxfp8"], tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="module")
def subject(server, folders, weights):
    cold = [run("in_process.cold_hashes", folder, qrefit.Recipe("mxfp8"), False) for folder in folders]
    return contract.Subject(server.url, weights, cold, lambda: server.choice(1, [5]), server.fault, KEY)


def generated(choice):
    logprobs = [step["logprob"] for step in choice["logprobs"]["content"]]
    return list(zip(choice["token_ids"], logprobs, strict=True))


def versions(choice):
    return [span["version"] for span in choice["weight_versions"]]


@pytest.fixture(scope="module")
def stock(folders, tmp_path_factory):
    saved = run("in_process.export", folders, qrefit.Recipe("mxfp8"), tmp_path_factory.mktemp("saved"))
    return [run("in_process.stock_generation", each, PROMPT, 2) for each in saved]


def test_tokens_follow_each_sync_and_equal_those_of_stock_vllm(server, weights, stock):
    assert stock[0] != stock[1]
    first = server.choice()
    assert (generated(first), versions(first)) == (stock[0], ["0"])
    for version, (which, transport) in enumerate([(1, "shm"), (0, "bytes")], 1):
        with qrefit.connect(server.url, api_key=KEY, transport=transport) as link:
            link.sync(weights[which])
        choice = server.choice()
        assert (generated(choice), versions(choice)) == (stock[which], [str(version)])


def test_the_interpreted_kernels_agree_with_the_embedded_engine(folders, stock):
    tokens, logprobs = zip(*stock[1], strict=True)
    expected = run("in_process.embedded_logprobs", folders[1], RECIPE, [*PROMPT, *tokens])
    assert logprobs == pytest.approx(expected[-2:], abs=0.02)


@pytest.mark.parametrize("check", contract.CHECKS)
def test_the_contract(subject, check):
    contract.CHECKS[check](subject)


def after_a_request_began(server, pool, requests, tokens, weights):
    """The link asks for the first tensor once its attempt is open, so only the pause is still to come."""
    requests.append(pool.submit(server.choice, tokens, [5]))
    server.wait_for_a_request()
    yield from weights.items()


@pytest.mark.parametrize(("in_flight", "tokens"), [("drain", 12), ("abort", 60), ("continue", 30)])
def test_a_request_in_flight(subject, server, in_flight, tokens):
    with subject.connect(in_flight=in_flight) as link, ThreadPoolExecutor() as pool:
        requests = []
        link.sync(subject.weights[0], version=1)
        link.sync(after_a_request_began(server, pool, requests, tokens, subject.weights[0]), version=2)
    choice = requests[0].result()
    assert choice["finish_reason"] == ("abort" if in_flight == "abort" else "length")
    assert versions(choice) == (["1", "2"] if in_flight == "continue" else ["1"])


def test_a_suspended_request_does_not_go_on_under_a_mixture(subject, server):
    with subject.connect(in_flight="continue", on_failure="block") as link, ThreadPoolExecutor() as pool:
        requests = []
        with server.fault(), pytest.raises(qrefit.SyncError, match="blocked"):
            link.sync(after_a_request_began(server, pool, requests, 60, subject.weights[1]))
        assert requests[0].result()["finish_reason"] == "abort"
        link.sync(subject.weights[0])


def test_a_request_that_comes_in_mid_sync_waits_for_the_new_version(subject, server):
    with subject.connect(**contract.SMALL_BUCKETS) as link, ThreadPoolExecutor() as pool:
        late = []

        def stream():
            yield from subject.weights[0].items()
            late.append(pool.submit(server.choice, 1, [5]))
            assert not wait(late, timeout=1).done

        link.sync(stream(), version=99)
    assert versions(late[0].result()) == ["99"]


def test_two_ranks(folders, weights, stock, tmp_path):
    with servers.running(folders[0], ["--linear", "mxfp8", "--tensor-parallel-size=2"], tmp_path) as server:
        with qrefit.connect(server.url, api_key=KEY) as link:
            link.sync(weights[1])
            assert len(link._census()) == 2 and link.verify(weights[1]) == []
        tokens, logprobs = zip(*generated(server.choice()), strict=True)
    assert list(tokens) == [token for token, _ in stock[1]]
    assert logprobs == pytest.approx([logprob for _, logprob in stock[1]], abs=0.02)  # Sums come in another order.


@pytest.mark.sweep
def test_a_server_with_two_replicas_is_blocked_on_dummy_weights(folders, weights, stock, tmp_path):
    options = ["--linear", "mxfp8", "--data-parallel-size=2", "--load-format=dummy"]
    with servers.running(folders[0], options, tmp_path) as server, qrefit.connect(server.url, api_key=KEY) as link:
        assert requests.get(f"{server.url}/health_weights", timeout=60).status_code == 503
        with pytest.raises(qrefit.EngineBlocked, match="dummy weights"):
            server.choice()
        link.sync(weights[1])
        assert len(link._census()) == 2 and link.verify(weights[1]) == []
        assert generated(server.choice()) == stock[1]


@pytest.mark.parametrize("key", [None, "another"])
def test_the_route_needs_the_key(server, key):
    with pytest.raises(qrefit.SyncError, match="refused the key"):
        qrefit.connect(server.url, api_key=key)


def test_decoding_and_prefill_score_a_check_s_tokens_alike(server, folders, weights):
    with qrefit.connect(server.url, api_key=KEY) as link:
        link.sync(weights[1])

        def scores(prompt, steps):
            reply = link._replicas[0].call(Score(prompts=[prompt], steps=steps, seconds=300))
            return [tuple(position[0]) for position in reply["scores"][0]]

        sampled, decoded = zip(*scores([5, 9], 2), strict=True)
        tokens, filled = zip(*scores([5, 9, *sampled], 0), strict=True)
    expected = run("in_process.embedded_logprobs", folders[1], RECIPE, [5, *tokens])
    assert tokens == (9, *sampled) and link.recipe == RECIPE
    assert [*filled, *decoded] == pytest.approx([*expected, *expected[-2:]], abs=0.02)


@pytest.mark.sweep  # Its 32 steps take a minute under Triton's interpreter.
def test_the_check_passes(server, folders, weights):
    with qrefit.connect(server.url, api_key=KEY) as link:
        link.sync(weights[1])
    report = run("in_process.check", server.url, KEY, folders[1])
    assert 0 < report.distance < report.bound


def test_metrics_and_the_log_tell_of_a_sync(server, weights):
    with qrefit.connect(server.wait().url, api_key=KEY) as link:
        link.sync(weights[0], version=4100)
        syncs = link.status()[0].counts["syncs"]
    metrics = requests.get(f"{server.url}/metrics", timeout=60).text.splitlines()
    assert {"qrefit_version 4100.0", 'qrefit_state{state="serving"} 1.0', f"qrefit_syncs_total {syncs}.0"} <= {*metrics}
    assert (server.folder / "log").read_text().count("qrefit committed version 4100:") == 1


def test_the_load_time_that_vllm_logs_lies_within_the_start(server):
    [seconds] = re.findall(r"Loading weights took (\S+) seconds", (server.folder / "log").read_text())
    assert 0 <= float(seconds) <= server.start_seconds
