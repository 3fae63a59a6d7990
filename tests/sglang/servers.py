"""Real SGLang servers on loopback, each in a process group of its own."""

import contextlib
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import requests

from tests.ports import free_port
from tests.sglang import in_process
from tests.sglang.harness import cpu_flags, gpu_flags

KEY = "the-admin-key"
PROMPT = list(range(3, 35))
FAULTS = Path(__file__).parent / "faults"


def command_line(flags):
    for name, value in flags.items():
        if value is not False:
            yield f"--{name.replace('gemm_runner', 'gemm').replace('_', '-')}"
            yield from () if value is True else map(str, value if isinstance(value, list) else [value])


def _python(arguments, environment, log, fresh):
    """In a fork: what `python *arguments` does. Only a `fresh` interpreter starts its engine as a user's would."""
    os.setsid()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if fresh:
        os.execve(sys.executable, [sys.executable, *arguments], environment)
    os.environ.update(environment.items() - os.environ.items())  # setproctitle needs the first variable in its place.
    sys.path.insert(0, str(FAULTS))
    in_process.fork_engines()
    kind, program, *sys.argv[1:] = arguments
    if kind == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {})


class Server:
    def __init__(self, command, folder, environment, flags, fresh):
        port = flags.get("port") or free_port()
        self.url, self.folder, self.log = f"http://127.0.0.1:{port}", folder, folder / "server.log"
        environment = os.environ | environment | {"QREFIT_TEST_FAULTS": str(folder)}
        environment["PYTHONPATH"] = os.pathsep.join([str(FAULTS), *filter(None, [os.environ.get("PYTHONPATH")])])
        small = gpu_flags() if flags.get("device") == "cuda" else cpu_flags(sleep_on_idle=True)
        flags = command_line(small | {"port": port, "admin_api_key": KEY} | flags)
        arguments = [*map(str, command), *flags], environment, self.log, fresh
        self.log.touch()
        self.process = in_process.forks().Process(target=_python, args=arguments)
        self.process.start()

    def wait(self):
        deadline = time.monotonic() + 600
        while self.process.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(requests.ConnectionError):
                requests.get(f"{self.url}/model_info", timeout=60).raise_for_status()
                return self
            time.sleep(0.2)
        raise AssertionError(f"The server did not start:\n{self.log.read_text()[-6000:]}")

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # It may not have its own group yet.
        self.process.join()

    def post(self, route, **body):
        return requests.post(self.url + route, json=body, headers={"Authorization": f"Bearer {KEY}"}, timeout=300)

    def generate(self, tokens=4, **body):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return self.post(
            "/generate", **{"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True} | body
        )

    def logprobs(self, tokens=4):
        """Of the prompt and of what follows it. Asking for the prompt's keeps the prefix cache out of it."""
        reply = self.generate(tokens, logprob_start_len=0)
        assert reply.ok, reply.text
        info = reply.json()["meta_info"]
        return [entry[0] for entry in info["input_token_logprobs"][1:] + info["output_token_logprobs"]]

    def version(self):
        return self.generate(1).json()["meta_info"]["weight_version"]

    @contextlib.contextmanager
    def fault(self, name, layer=""):
        """Arms one of the faults that tests/sglang/faults plants in the schedulers. It strikes once."""
        (self.folder / name).write_text(layer)
        try:
            yield
        finally:
            (self.folder / name).unlink(missing_ok=True)


class Target:
    """A server as a `stops.Target`. `expected` are the logprobs of the prompt under each of the two checkpoints.

    `nodes` are the launchers of its further ranks.
    """

    key = KEY

    def __init__(self, server, checkpoints, expected, nodes=()):
        self._server, self._expected, self.checkpoints = server, expected, checkpoints
        self.url, self.folder, self.front, self.close = server.url, server.folder, server.process.pid, server.stop
        children = [child for each in (server, *nodes) for child in psutil.Process(each.process.pid).children(True)]
        self.ranks = [
            pid for title, pid in sorted((each.cmdline(), each.pid) for each in children) if "sched" in title[0]
        ]

    def request(self):
        reply = self._server.generate(logprob_start_len=0)
        assert reply.ok, reply.text
        info = reply.json()["meta_info"]
        version, values = int(info["weight_version"]), [entry[0] for entry in info["input_token_logprobs"][1:]]
        # Batches round differently, by far less than the versions differ.
        assert values == pytest.approx(self._expected[version % 2][: len(values)], abs=0.02)
        assert values != pytest.approx(self._expected[1 - version % 2][: len(values)], abs=0.1)
        return version


@contextlib.contextmanager
def running(command, folder, environment=None, fresh=False, **flags):
    server = Server(command, folder, environment or {}, flags, fresh)
    try:
        yield server
    finally:
        server.stop()


def qrefit_serve(model, *options):
    return ["-c", "from qrefit._cli import main; main()", "serve", model, *options]


def stock_serve(model):
    return ["-m", "sglang.launch_server", "--host", "127.0.0.1", "--model-path", model]
