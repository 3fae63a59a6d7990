"""Real workers behind the real router: a link finds them, and a blocked one leaves the rotation and comes back."""

import contextlib
import subprocess
import sys
import time

import pytest
import requests

import qrefit
from qrefit._weights import Checkpoint
from qrefit.engines.sglang import launch_args
from tests.sglang import servers
from tests.sglang.harness import OLD

pytestmark = pytest.mark.skipif(OLD, reason="only the new release's environment has the router")

BODY = {"input_ids": servers.PROMPT, "sampling_params": {"max_new_tokens": 1}}


def until(condition):
    deadline = time.monotonic() + 180
    while True:
        with contextlib.suppress(requests.ConnectionError):
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(0.1)


def worker(checkpoint, folder, environment=None, **flags):
    folder.mkdir(exist_ok=True)
    flags |= launch_args(checkpoint, qrefit.Recipe(), device="cpu", load_format="dummy")
    flags["custom_weight_loader"] = flags["custom_weight_loader"][0]
    return servers.running(servers.stock_serve(flags.pop("model_path")), folder, environment, **flags)


@contextlib.contextmanager
def router(log, workers, *flags, listing=None):
    """`listing` are the flags that name the workers, if those are not all alike."""
    port = servers.free_port()
    addresses = [
        "--host=127.0.0.1",
        f"--port={port}",
        "--prometheus-host=127.0.0.1",
        f"--prometheus-port={servers.free_port()}",
    ]
    command = [sys.executable, "-m", "sglang_router.launch_router", *addresses, "--policy=round_robin", *flags]
    with (
        log.open("w") as file,
        subprocess.Popen([*command, *(listing or ["--worker-urls", *workers])], stdout=file, stderr=file) as process,
    ):
        try:
            until(lambda: len(health(f"http://127.0.0.1:{port}")) == len(workers))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def health(url):
    return {each["url"]: each["is_healthy"] for each in requests.get(f"{url}/workers", timeout=60).json()["workers"]}


def versions(url):
    """Of enough requests to reach every worker. None may fail."""
    replies = [requests.post(f"{url}/generate", json=BODY, timeout=120) for _ in range(6)]
    assert all(reply.ok for reply in replies), [reply.text for reply in replies]
    return {int(reply.json()["meta_info"]["weight_version"]) for reply in replies}


def test_a_worker_dies_and_comes_back_and_another_joins(checkpoints, tmp_path):
    folders = checkpoints("qwen3_moe")
    weights = [dict(Checkpoint(folder).items()) for folder in folders]
    checks = [
        "--health-check-endpoint=/health_weights",
        "--health-check-interval-secs=1",
        "--health-check-timeout-secs=30",
    ]
    with contextlib.ExitStack() as stack:
        first, second, third = (stack.enter_context(worker(folders[0], tmp_path / name)) for name in "abc")
        url = stack.enter_context(router(tmp_path / "log", [first.wait().url, second.wait().url], *checks))
        link = stack.enter_context(qrefit.connect(url, api_key=servers.KEY))
        assert len(link.sync(weights[0]).bytes_by_rank) == 2

        requests.post(f"{url}/workers", json={"url": third.wait().url}, timeout=60).raise_for_status()
        until(lambda: health(url) == {first.url: True, second.url: True, third.url: False})
        assert versions(url) == {1}
        assert len(link.sync(weights[1]).bytes_by_rank) == 3
        until(lambda: all(health(url).values()))
        assert versions(url) == {2}

        second.stop()
        until(lambda: not health(url)[second.url])
        with pytest.warns(UserWarning, match=f"{second.url} is down"):
            assert len(link.sync(weights[0]).bytes_by_rank) == 2
        port = int(second.url.rpartition(":")[2])
        second = stack.enter_context(worker(folders[0], tmp_path / "b", port=port)).wait()
        assert requests.get(f"{second.url}/health", timeout=60).ok
        assert requests.get(f"{second.url}/health_weights", timeout=60).status_code == 503
        assert not health(url)[second.url] and versions(url) == {3}
        # A router that asks only /health keeps the blocked worker, and repeats its requests on another.
        with router(tmp_path / "plain", [first.url, second.url]) as plain:
            assert versions(plain) == {3}

        assert link.sync(weights[1]).version == 4 and link.verify(weights[1]) == []
        until(lambda: all(health(url).values()))
        assert versions(url) == {4} and second.logprobs() == first.logprobs()
