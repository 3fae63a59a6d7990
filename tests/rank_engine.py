"""A cheap server with real processes: the vLLM adapter's front end, and two ranks that are embedded engines.

Rank 0 is the front end's child. Rank 1 is not, as if it ran on another host.
"""

import asyncio
import contextlib
import http.client
import json
import multiprocessing
import os
import signal
import threading

import pytest
import torch.distributed as dist

import qrefit
from qrefit._transaction import Rank
from qrefit._transaction.messages import Continue, Suspend
from qrefit.engines._vllm.front import Front
from tests import http_engine, refit, stops
from tests.sglang.faults import qrefit_test_strikes as strikes

RANKS = 2
PASSES = 3  # Forward passes of one request, between which a sync could come.


class _Rank(Rank):
    def take_step(self, step):
        return None if isinstance(step, Suspend | Continue) else super().take_step(step)


def _rank(engine, number, folder, pipe):
    if number and os.fork():
        os._exit(0)
    store = dist.TCPStore("127.0.0.1", pipe.recv(), is_master=not number, wait_for_workers=False)
    pipe.send((os.getpid(), store.port))
    dist.init_process_group("gloo", store=store, rank=number, world_size=RANKS)
    strikes.plant(folder, lambda: number)
    rank = _Rank(engine._receiver, lambda: None)
    while True:
        text = pipe.recv()
        reply = engine.logprobs(refit.TOKENS)[0].tolist() if text is None else rank.handle(json.loads(text))
        pipe.send(json.dumps(reply))


class _Client:
    """As in a real engine, replies are matched to messages by their order alone, and a dead rank's never comes."""

    def __init__(self, pipes):
        self._pipes, self._turn, self._running, self.version = pipes, asyncio.Lock(), 0, 0

    def _exchange(self, text):
        try:
            for pipe in self._pipes:
                pipe.send(text)
            return [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError):
            threading.Event().wait()

    async def ask(self, text):
        async with self._turn:
            return await asyncio.to_thread(self._exchange, text)

    async def generate(self):
        try:
            return [json.loads(reply) for _ in range(PASSES) for reply in await self.ask(None)], self.version
        finally:
            self._running -= 1

    async def enter(self):
        self._running += 1

    def is_busy(self):
        return self._running > 0

    async def pause(self, in_flight):
        await self.ask('{"op": "suspend"}')

    async def resume(self, version):
        self.version = version
        for reply in map(json.loads, await self.ask('{"op": "proceed"}')):
            if "error" in reply:
                raise RuntimeError(reply["error"])

    def describe(self):
        return {}


def _handler(generate):
    class Handler(http_engine.Handler):
        def do_GET(self):
            try:
                status, text = 200, json.dumps(generate())
            except qrefit.EngineBlocked as error:
                status, text = 503, str(error)
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

    return Handler


async def _front(pipes, port, ready):
    client, loop = _Client(pipes), asyncio.get_running_loop()
    front = Front(client)

    async def generate():
        await front.admit(client.enter)
        return await client.generate()

    handler = _handler(lambda: asyncio.run_coroutine_threadsafe(generate(), loop).result())
    with http_engine.serving(front, port, handler) as server:
        ready.send(server.url)
        await asyncio.Event().wait()


def _serve(checkpoint, folder, port, ready):
    os.setsid()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    engine, pipes = qrefit.EmbeddedEngine(checkpoint, refit.RECIPE, device="cpu"), []
    store_port, pids = 0, []
    for number in range(RANKS):
        ours, theirs = multiprocessing.Pipe()
        if not os.fork():
            _rank(engine, number, folder, theirs)
        theirs.close()
        ours.send(store_port)
        pid, store_port = ours.recv()
        pipes.append(ours)
        pids.append(pid)
    ready.send(pids)
    asyncio.run(_front(pipes, port, ready))


class Server:
    """A `stops.Target`. It starts on the weights of seed 0."""

    key = None

    def __init__(self, folder):
        self.folder, self.checkpoints = folder, [refit._folder(seed).name for seed in (0, 1)]
        self._expected = [refit.engine(seed).logprobs(refit.TOKENS)[0].tolist() for seed in (0, 1)]
        self._start(0)

    def _start(self, port):
        ours, theirs = multiprocessing.Pipe()
        self._process = stops.forks().Process(target=_serve, args=(self.checkpoints[0], self.folder, port, theirs))
        self._process.start()
        theirs.close()
        self.ranks, self.url, self.front = ours.recv(), ours.recv(), self._process.pid

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.front, signal.SIGKILL)
        self._process.join()

    def restart(self):
        self.close()
        self._start(int(self.url.rpartition(":")[2]))

    def request(self):
        host = self.url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(host, timeout=stops.PATIENCE)) as connection:
            connection.request("GET", "/")
            reply = connection.getresponse()
            text = reply.read().decode()
        if reply.status != 200:
            raise qrefit.EngineBlocked(text)
        passes, version = json.loads(text)
        assert all(each == pytest.approx(self._expected[version % 2], abs=1e-4) for each in passes), "A mixture."
        return version
