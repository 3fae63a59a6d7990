"""Lanes and givers on real sockets, with peers that are stopped and killed."""

import contextlib
import gc
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from qrefit._transport import cuda_ipc, lending, movers
from qrefit._transport.cargo import Filling
from qrefit._transport.giver import Cargo, Giver, Refused
from qrefit._transport.lane import KINDS, Lane
from qrefit._transport.memory import SharedMemory
from tests import stops

CPU, GPU, LEASE = torch.device("cpu"), torch.device("cuda", 0), 20
NIXL = pytest.param("nixl", marks=pytest.mark.skipif(not movers.abilities(CPU)["nixl"], reason="needs NIXL"))
FAR = ["gloo", NIXL]
REMOTE = ["shm", *FAR]
ALL = ["local", *REMOTE]
BIG = 3_000_000


def never(silence):
    return False


def pattern(size, seed=0):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


class Shelf:
    """A stock that does what each request says."""

    def __init__(self, device=CPU):
        self.device, self.alive, self.asked, self.cargo, self.memory = device, True, 0, None, None

    def get(self, request, lends, timeout):
        self.asked += 1
        if "refuse" in request:
            raise Refused(request["refuse"])
        if "crash" in request:
            raise KeyError(request["crash"])
        if "size" not in request:
            time.sleep(0 if self.cargo else timeout)
            return self.cargo
        data, filling = pattern(request["size"], request.get("seed", 0)).to(self.device), None
        if "stall_at" in request:
            filling = Filling()
            filling.advance(request["stall_at"])
        if "lend" in request:
            self.memory = SharedMemory(lends, len(data), self.device)
            return Cargo({}, self.memory.tensor.copy_(data), self.memory)
        if self.memory is not None:
            self.memory.close()
        return Cargo({"lends": lends}, data, filling=filling)

    def is_alive(self):
        return self.alive


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def pair(closing):
    def pair(kind, lease=LEASE, device=CPU):
        shelf = Shelf(device)
        giver = closing(Giver(shelf, lease, device))
        giver.listen_near() if kind in ("shm", "cuda") else giver.listen_far("127.0.0.1")
        return shelf, giver, closing(Lane(json.loads(json.dumps(giver.address)), [kind], device, lease))

    return pair


def _serve(pipe, device, environment):
    os.environ.update(environment)
    freed, free = [], cuda_ipc.free
    cuda_ipc.free = lambda tensor: (freed.append(len(tensor)), free(tensor))
    giver = Giver(Shelf(device), LEASE, device)
    giver.listen_near()
    giver.withdraw()
    pipe.send(giver.address)
    while True:
        if pipe.recv() == "close":
            giver.close()
        pipe.send(freed)


@pytest.fixture
def spawn():
    processes = []

    def spawn(device=CPU, **environment):
        ours, theirs = stops.forks().Pipe()
        processes.append(stops.forks().Process(target=_serve, args=(theirs, device, environment), daemon=True))
        processes[-1].start()
        theirs.close()
        processes[-1].ask = lambda order: (ours.send(order), ours.recv())[1]
        return processes[-1], ours.recv()

    yield spawn
    for process in processes:
        process.kill()
        process.join()


def soon(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def check_takes(lane):
    """Cargos of any size arrive, and each outlives the next take."""
    before = None
    for seed, size in enumerate([1, 0, 1000, BIG, BIG, BIG + 1, 17, 40_000_000, 5]):
        cargo, expected = lane.take({"size": size, "seed": seed}, never), pattern(size, seed)
        assert torch.equal(cargo.data.cpu(), expected)
        assert before is None or torch.equal(before[0].cpu(), before[1])
        before = cargo.data, expected
    assert cargo.note == {"lends": lane.kind if lane.kind in ("local", "shm", "cuda") else None}


@pytest.mark.parametrize("kind", ALL)
def test_cargos_arrive(pair, kind):
    _, _, lane = pair(kind)
    check_takes(lane)
    assert (lane.kind, lane.skipped, lane.local_host) == (kind, {}, None if kind in ("local", "shm") else "127.0.0.1")


@pytest.mark.parametrize("kind", ALL)
def test_a_refusal_leaves_the_lane_usable_and_a_crash_does_not(pair, kind):
    _, _, lane = pair(kind)
    with pytest.raises(Refused, match=r"^not now$"):
        lane.take({"refuse": "not now"}, never)
    assert len(lane.take({"size": 3}, never).data) == 3
    with pytest.raises(OSError, match="no such box"):
        lane.take({"crash": "no such box"}, never)
    assert not lane.is_open
    with pytest.raises(OSError, match="closed"):
        lane.take({"size": 3}, never)


@pytest.mark.parametrize("kind", ["local", "shm"])
def test_keep_alives_last_as_long_as_the_stock_is_alive(pair, kind):
    shelf, _, lane = pair(kind, lease=0.8)
    threading.Timer(1, setattr, (shelf, "alive", False)).start()
    start = time.monotonic()
    with pytest.raises(OSError, match="overdue"):
        lane.take({}, lambda silence: silence > 0.7)
    assert time.monotonic() - start > 1.2
    time.sleep(0.3)
    asked = shelf.asked
    time.sleep(0.2)
    assert shelf.asked == asked


def test_memory_is_lent_and_dropped_once_it_is_closed(pair):
    def mapped():
        return sum("memfd:qrefit" in each.path and each.size >= BIG for each in psutil.Process().memory_maps(False))

    gc.collect()
    (shelf, _, lane), memory, before = pair("shm"), SharedMemory("shm", BIG, CPU), mapped()
    shelf.cargo = Cargo({}, memory.tensor[100:200], memory)
    data = lane.take({}, never).data
    memory.tensor[100] = 7
    assert data[0] == 7 and mapped() == before + 1
    shelf.cargo = data = None
    memory.close()
    lane.take({"size": 1}, never)
    assert soon(lambda: mapped() == before - 1)


def test_the_first_kind_that_attaches_is_taken_and_only_failures_are_skipped(pair, closing, monkeypatch):
    _, giver, _ = pair("shm")
    assert closing(Lane(giver.address, KINDS, CPU, LEASE)).kind == "local"
    monkeypatch.setattr(lending, "map_descriptor", lambda _, size: torch.zeros(size, dtype=torch.uint8))
    lane = closing(Lane(giver.address, ["cuda", "shm", "nccl", "gloo"], CPU, LEASE))
    assert lane.kind == "gloo" and list(lane.skipped) == ["shm"]
    with pytest.raises(OSError, match=r"cuda: it needs a GPU.*shm: the probe arrived with other bytes"):
        Lane(giver.address, ["cuda", "shm"], CPU, LEASE)


def test_nccl_needs_two_gpus_and_one_version():
    ours = {"gpu": "a", "nccl": "2.27.3", "nccl_host": None}
    assert "same GPU" in movers.obstacle("nccl", ours, ours, True)
    assert movers.obstacle("nccl", ours, ours | {"nccl_host": "other"}, True) is None
    with pytest.raises(OSError, match=r"2\.28\.9.*2\.27\.3"):
        movers.obstacle("nccl", ours, ours | {"gpu": "b", "nccl": "2.28.9"}, True)


def test_the_path_can_be_withdrawn_and_made_again(pair, closing):
    _, giver, _ = pair("shm")
    path = giver.address["near"][1]
    lane = closing(Lane(giver.address | {"near": [path]}, ["shm"], CPU, LEASE))
    giver.withdraw()
    assert not os.path.exists(path) and len(lane.take({"size": 3}, never).data) == 3
    giver.listen_near()
    closing(Lane(giver.address | {"near": [path]}, ["shm"], CPU, LEASE))
    giver.close()
    assert not os.path.exists(path)


def test_a_wrong_secret_or_a_bad_greeting_never_reaches_the_stock(pair):
    shelf, giver, lane = pair("gloo")
    with pytest.raises(OSError, match="the secret is wrong"):
        Lane(giver.address | {"secret": "é"}, KINDS, CPU, LEASE)
    for greeting in (b"hello\n", b"[]\n", b"x" * 2000, b'{"request": {}}\n'):
        with socket.create_connection(tuple(giver.address["far"][0]), 5) as connection:
            connection.sendall(greeting)
            assert list(json.loads(connection.recv(4096))) == ["error"]
    assert shelf.asked == 0 and len(lane.take({"size": 3}, never).data) == 3


@pytest.mark.parametrize("second", ALL)
@pytest.mark.parametrize("fails", [False, True])
def test_a_relay_forwards_chunks_as_they_come_and_fails_with_its_source(pair, second, fails):
    (source, _, upper), (relay, _, lower) = pair("gloo"), pair(second)
    filling, arrived = Filling(), []
    source.cargo = Cargo({"n": 1}, pattern(BIG), filling=filling)
    filling.advance(BIG // 2)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(upper.take, {}, never, lambda cargo: setattr(relay, "cargo", cargo))
        last = pool.submit(lower.take, {}, never, arrived.append)
        early = soon(lambda: relay.cargo if second == "shm" else arrived and arrived[0].has(BIG // 4))
        filling.fail("the trainer died") if fails else filling.advance(BIG)
        assert early
        if fails:
            with pytest.raises(OSError, match="the trainer died"):
                last.result(5)
        else:
            assert torch.equal(last.result(5).data, pattern(BIG)) and last.result().note == {"n": 1}


@pytest.mark.parametrize("kind", REMOTE)
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_giver_fails_in_mid_cargo(spawn, closing, kind, number):
    process, address = spawn()
    lane = closing(Lane(address, [kind], CPU, LEASE))
    lane._control.lease = 1  # Attaching may take longer than this on a busy machine.
    threading.Timer(0.3, os.kill, (process.pid, number)).start()
    start = time.monotonic()
    with pytest.raises(OSError):
        lane.take({"size": BIG, "stall_at": BIG // 2}, lambda silence: silence > 1)
    assert time.monotonic() - start < 4 and not lane.is_open


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("closed", ["lane", "giver"])
@pytest.mark.parametrize("request_", [{}, {"size": BIG, "stall_at": BIG // 2}], ids=["waiting", "moving"])
def test_closing_ends_a_take_and_leaves_nothing(pair, kind, closed, request_):
    def held():
        gc.collect()
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    for each in pair(kind)[1:]:  # A library may keep something from its first use.
        each.close()
    before = held()
    shelf, giver, lane = pair(kind)
    with ThreadPoolExecutor(1) as pool:
        taking = pool.submit(lane.take, request_, never)
        assert soon(lambda: shelf.asked)
        time.sleep(0.1)
        (lane if closed == "lane" else giver).close()
        try:
            assert isinstance(taking.exception(3), OSError)
        finally:
            lane.close()
    giver.close()
    del taking
    assert soon(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))


@pytest.mark.gpu
def test_cuda_memory_is_freed_only_after_the_lane_lets_go(spawn, closing):
    process, address = spawn(GPU)
    lane = closing(Lane(address, KINDS, GPU, LEASE))
    assert lane.kind == "cuda"
    check_takes(lane)
    for size, let_go in ((BIG, lambda: lane.take({"size": 1}, never)), (BIG + 1, lambda: None)):
        data = lane.take({"size": size, "lend": True}, never).data
        lane.take({"size": 1}, never)  # The stock closes the memory.
        if size > BIG:
            process.ask("close")
            lane.close()
        time.sleep(0.3)
        assert size not in process.ask("freed") and torch.equal(data.cpu(), pattern(size))
        del data
        let_go()
        assert soon(lambda size=size: size in process.ask("freed"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["shm", "gloo"])
def test_gpu_cargos_cross_host_memory(pair, kind):
    check_takes(pair(kind, device=GPU)[2])


@pytest.mark.gpu
def test_nccl_lanes_run_side_by_side_and_outlive_a_stopped_giver(spawn, closing):
    processes, addresses = zip(
        *(spawn(GPU, NCCL_HOSTID=f"giver-{n}", NCCL_SOCKET_IFNAME="lo") for n in range(2)), strict=True
    )
    with ThreadPoolExecutor(4) as pool:
        lanes = list(pool.map(lambda address: closing(Lane(address, ["nccl"], GPU, LEASE)), addresses * 2))
        list(pool.map(check_takes, lanes))
    lanes[0]._control.lease = 1
    threading.Timer(0.5, os.kill, (processes[0].pid, signal.SIGSTOP)).start()
    with pytest.raises(OSError, match="nothing moved"):
        lanes[0].take({"size": 10 * BIG, "stall_at": BIG}, never)
    check_takes(lanes[1])
