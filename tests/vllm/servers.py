"""Real `qrefit serve --engine vllm` servers on loopback."""

import contextlib
import importlib.metadata
import json
import os
import signal
import time

import requests

import qrefit
from tests.ports import free_port
from tests.vllm import forks

KEY = "the-key"
PROMPT = list(range(3, 23))  # Longer than a block, so that the prefix cache has something to keep.
IS_OLD = importlib.metadata.version("vllm").startswith("0.24.")  # The release that verl pins.
KERNELS = {} if IS_OLD else {"enable_jit_warmup": False}
FLAGS = ["--api-key", KEY, "--kernel-config", json.dumps(KERNELS), *([] if IS_OLD else ["--enable-scale-out"])]


class Server:
    def __init__(self, model, options, folder):
        port = free_port()
        self.url, self.folder = f"http://127.0.0.1:{port}", folder
        arguments = "in_process.serve", model, [*options, *FLAGS, f"--port={port}"], folder
        self.process = forks.CONTEXT.Process(target=forks.call, args=arguments)
        self.process.start()
        self.started, self.start_seconds = time.monotonic(), None

    def wait(self):
        deadline = time.monotonic() + 600
        while self.process.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(requests.ConnectionError):
                requests.get(f"{self.url}/health", timeout=600).raise_for_status()
                self.start_seconds = self.start_seconds or time.monotonic() - self.started
                return self
            time.sleep(0.1)
        raise AssertionError(f"The server did not start:\n{(self.folder / 'log').read_text()[-12000:]}")

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def choice(self, tokens=2, prompt=PROMPT):
        sampling = {"temperature": 0, "max_tokens": tokens, "logprobs": 0, "detokenize": False, "ignore_eos": True}
        body = {"token_ids": prompt, "sampling_params": sampling, "return_weight_versions": True}
        headers = {"Authorization": f"Bearer {KEY}"}
        reply = requests.post(f"{self.url}/inference/v1/generate", json=body, headers=headers, timeout=300)
        if reply.status_code == (400 if IS_OLD else 503) and "refuses to generate" in reply.text:
            raise qrefit.EngineBlocked(reply.text)
        assert reply.ok, reply.text + (self.folder / "log").read_text()[-9000:]
        return reply.json()["choices"][0]

    def wait_for_a_request(self):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            lines = requests.get(f"{self.url}/metrics", timeout=60).text.splitlines()
            if any(line.startswith("vllm:num_requests_running") and line.endswith(" 1.0") for line in lines):
                return
            time.sleep(0.02)
        raise AssertionError("No request began to run.")

    @contextlib.contextmanager
    def fault(self):
        (self.folder / "fault").touch()
        try:
            yield
        finally:
            (self.folder / "fault").unlink()


@contextlib.contextmanager
def running(model, options, folder):
    server = Server(model, options, folder)
    try:
        yield server.wait()
    finally:
        server.stop()
