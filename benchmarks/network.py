"""Syncs between hosts, from FSDP2 shards into real SGLang servers, each figure beside its target and its reference.

    python benchmarks/network.py [speed] [shares] [replicas] [routes] [failure]

The hosts are network namespaces with rate-limited links, which it makes and removes, so it needs Linux, root and
iproute2. Engines run on the CPU: use an environment from tests/sglang/env/setup.sh, with `nixl` or `nixl-cu12` for the
NIXL rows. Choose a rate at which the links are the limit, and not the cores. Every case ends with `verify`. The exit
status is 1 if a target is missed.
"""

import argparse
import contextlib
import ctypes
import importlib
import itertools
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from namespaces import Process, Unavailable, call, network
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import qrefit
from qrefit._bench.model import Shape
from qrefit._selftest.model import small_engine
from qrefit._transport import nixl
from qrefit.engines.sglang import launch_args

PORT, KEY = 30000, "benchmark"
TRANSPORTS = ["broadcast", "nixl"] if nixl.package() else ["broadcast"]
PRELOADED = ["__main__", "qrefit._link", "sglang.srt.entrypoints.http_server", "sglang.srt.models.qwen3_moe"]


def serve(flags, log):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    cores = itertools.cycle(map(str, sorted(os.sched_getaffinity(0))))
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(itertools.islice(cores, flags["tp_size"]))
    multiprocessing.set_start_method("fork", force=True)  # Each process that is spawned would import SGLang anew.
    multiprocessing.set_start_method = lambda *_, **__: None
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import ServerArgs

    server_args = ServerArgs(**flags)
    server_args.resolve_once()
    launch_server(server_args)


def memory():
    fields = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {each[0][:-1]: int(each[1]) << 10 for each in fields if each[-1] == "kB"}


class Rank:
    """One of a Gloo group. It also moves bytes with each library alone, from rank 0 to rank 1."""

    def __init__(self, master, rank, world):
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"tcp://{master}", rank=rank, world_size=world)
        self.rank = rank

    def _median(self, move, repeats):
        times = []
        for _ in range(repeats + 1):
            dist.barrier()
            started = time.perf_counter()
            move()
            times.append(time.perf_counter() - started)
        dist.barrier()
        return statistics.median(times[1:])

    def broadcast(self, size, repeats):
        data = torch.ones(size, dtype=torch.uint8)
        return self._median(lambda: dist.recv(data, 0) if self.rank else dist.send(data, 1), repeats)

    def nixl(self, size, repeats):
        os.environ["NIXL_LOG_LEVEL"] = "WARN"
        api, data = importlib.import_module(f"{nixl.package()}._api"), torch.ones(size, dtype=torch.uint8)
        agent = api.nixl_agent(str(self.rank), api.nixl_agent_config(enable_prog_thread=not self.rank))
        agent.register_memory(data)
        offer = [agent.get_agent_metadata(), data.data_ptr()]
        dist.broadcast_object_list(offer, 0)
        if not self.rank:
            return self._median(lambda: None, repeats)
        peer, remote = agent.add_remote_agent(offer[0]), agent.get_xfer_descs([(offer[1], size, 0)], "DRAM")

        def read():
            handle = agent.initialize_xfer("READ", agent.get_xfer_descs(data), remote, peer)
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE"

        return self._median(read, repeats)


class Trainer(Rank):
    """It holds each tensor as FSDP2 does, cut along the first dimension, unless it is `replicated`."""

    def __init__(self, master, rank, world, shape, replicated):
        super().__init__(master, rank, world)
        mesh, placement = dist.init_device_mesh("cpu", (world,)), Replicate() if replicated else Shard(0)
        self.weights = {
            name: distribute_tensor(whole, mesh, [placement], src_data_rank=None).clone()
            for name, whole in shape.weights(torch.device("cpu"), stacked=True).items()
        }
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak.
        self.before, self.warned = memory(), []
        warnings.showwarning = lambda message, *_: self.warned.append(str(message))

    def connect(self, urls, options):
        self.link = qrefit.connect(None if self.rank else urls, group=dist.group.WORLD, api_key=KEY, **options)

    def step(self, number):
        """Changes the last bit of one weight in fifty, at random."""
        torch.manual_seed(number)
        for weight in self.weights.values():
            bits = weight.to_local().view(torch.int16).view(-1)
            bits[torch.randint(len(bits), (len(bits) // 50,))] ^= 1

    def sync(self):
        return self.link.sync(self.weights)

    def failing_sync(self):
        try:
            self.sync()
        except qrefit.SyncError as error:
            return [engine.state for engine in error.engines]
        raise AssertionError("The sync did not fail.")

    def remove(self, url):
        if not self.rank:
            self.link.remove(url)

    def finish(self):
        """Its warnings, its peak memory beyond its weights and code, and what two engine ranks hold of the model."""
        now = memory()
        peak = now["VmHWM"] - now["RssFile"] - self.before["VmRSS"] + self.before["RssFile"]
        assert self.link.verify(self.weights) == []
        self.link.close()
        # Both hold the norms and the routers, and each holds half of every other tensor.
        twice = {name for name in self.weights if name.endswith(("norm.weight", "mlp.gate.weight"))}
        held = sum(2 * weight.numel() * (1 + (name in twice)) for name, weight in self.weights.items())
        return self.warned, peak, held


class Client:
    def is_ready(self, url):
        with contextlib.suppress(qrefit.SyncError), qrefit.connect(url, api_key=KEY):
            return True
        return False


@dataclass
class Result:
    """`received` and `sent` are the kernel's counts for one sync, by host. `first_sent` is for the link's first."""

    report: qrefit.SyncReport
    seconds: float
    received: dict
    sent: dict
    first_sent: dict
    warned: list
    peak: int
    held: int

    def __str__(self):
        kinds = Counter(kind for lanes in self.report.lanes for kind, sources in lanes.items() for _ in sources)
        lanes = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
        return f"{self.seconds:.2f} s, lanes: {lanes}"


def url_of(host):
    return f"http://{host.address}:{PORT}"


def megabytes(sizes):
    return " + ".join(f"{size / 1e6:.1f}" for size in sizes) + " MB"


class Bench:
    """Its methods from `speed` on are the benchmark's parts. Each prints rows of the table."""

    def __init__(self, options, hosts, folder):
        self.options, self.hosts, self.folder = options, hosts, folder
        self.trainers, self.engines = hosts[:4], hosts[4:]
        self.shape = Shape(options.layers, options.experts, width=512, hidden=1024)
        Path(folder, "config.json").write_text(json.dumps(self.shape.config()))
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(PRELOADED)
        self.ports, self.steps, self.missed = itertools.count(20000, 20), itertools.count(), 0

    @contextlib.contextmanager
    def serving(self, *engines, ep_size=1):
        """Each engine is a list of hosts, with one tensor-parallel rank on each."""
        with contextlib.ExitStack() as stack:
            launchers, log = [], Path(self.folder, "engines.log")
            for hosts in engines:
                flags = small_engine(cpu=True) | {"load_format": "dummy", "log_level": "warning"}
                flags |= {"host": "0.0.0.0", "port": PORT, "admin_api_key": KEY, "sleep_on_idle": True}
                flags |= {"tp_size": len(hosts), "ep_size": ep_size, "nnodes": len(hosts)}
                if len(hosts) > 1:
                    flags["dist_init_addr"] = f"{hosts[0].address}:{next(self.ports)}"
                for number, host in enumerate(hosts):
                    arguments = launch_args(self.folder, qrefit.Recipe(), node_rank=number, **flags)
                    launchers.append(stack.enter_context(Process(self.context, host, serve, arguments, log)))
            with Process(self.context, self.trainers[0], Client) as client:
                for hosts in engines:
                    while not call([client], "is_ready", url_of(hosts[0]))[0]:
                        if not all(each.process.is_alive() for each in launchers):
                            sys.exit(f"An engine has ended:\n{log.read_text()[-4000:]}")
                        time.sleep(0.5)
            yield

    @contextlib.contextmanager
    def group(self, hosts, kind, *arguments):
        master = f"{hosts[0].address}:{next(self.ports)}"
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(Process(self.context, host, kind, master, rank, len(hosts), *arguments))
                for rank, host in enumerate(hosts)
            ]

    def sync(self, trainers, urls, replicated=False, repeats=None, **options):
        """The median of the syncs that follow a link's first."""
        with self.group(trainers, Trainer, self.shape, replicated) as ranks:
            call(ranks, "connect", urls, {"bucket_bytes": self.options.bucket_mib << 20} | options)
            syncs = []
            for _ in range(1 + (repeats or self.options.repeats)):
                call(ranks, "step", next(self.steps))
                before = {host: host.counters() for host in self.hosts}
                report = call(ranks, "sync")[0]
                after = {host: host.counters() for host in self.hosts}
                syncs.append([report, *({h: after[h][way] - before[h][way] for h in after} for way in (0, 1))])
            warned, peaks, held = zip(*call(ranks, "finish"), strict=True)
        report, received, sent = sorted(syncs[1:], key=lambda each: each[0].seconds)[(len(syncs) - 1) // 2]
        return Result(report, report.seconds, received, sent, syncs[0][2], warned[0], max(peaks), held[0])

    def row(self, case, figure, target="", met=True):
        self.missed += not met
        print(f"| {case} | {figure} | {target}{'' if met else ' **MISSED**'} |", flush=True)

    def at_most(self, case, ratio, limit, detail):
        self.row(case, f"{ratio:.2f} ({detail})", f"at most {limit}", ratio <= limit)

    def speed(self):
        first, second = self.engines[:2]
        with self.serving([first]):
            alone = {name: self.sync(self.trainers[:1], [url_of(first)], transport=name) for name in TRANSPORTS}
        for name, result in alone.items():
            size = sum(result.report.bytes_by_rank)
            with self.group([self.trainers[0], first], Rank) as ranks:
                own = call(ranks, name, size, self.options.repeats)[1]
            figure = f"{own / result.seconds:.0%} ({result}; the library alone {own:.2f} s for {megabytes([size])})"
            self.row(f"`{name}`: share of the library's speed", figure, "at least 70%", own / result.seconds >= 0.7)
        with self.serving([first, second]):
            for name, one in alone.items():
                two = self.sync(self.trainers[:2], [url_of(first)], transport=name)
                case = f"`{name}`: time of two hosts to two, over one to one"
                self.at_most(case, two.seconds / one.seconds, 0.6, f"{two}; one to one {one.seconds:.2f} s")

    def shares(self):
        hosts = self.engines[:2]
        urls = [url_of(hosts[0])]
        for name, ep_size, transport in (("TP2", 1, TRANSPORTS[0]), ("EP2", 2, TRANSPORTS[-1])):
            with self.serving(hosts, ep_size=ep_size):
                for layout in ("FSDP2", "replicated"):
                    result = self.sync(self.trainers, urls, layout == "replicated", 1, transport=transport)
                    case, held, told = f"Four {layout} ranks to {name}", result.held, result.report.bytes_by_rank
                    counted, sent = [result.received[h] for h in hosts], [result.sent[h] for h in self.trainers]
                    detail = f"kernel {megabytes(counted)}, report {megabytes(told)}, held {megabytes([held])}"
                    self.at_most(f"{case}: received over held", max(sum(counted), sum(told)) / held, 1.15, detail)
                    detail = f"{megabytes(sent)}; {result}; peak memory beyond the weights {result.peak >> 20} MiB"
                    self.at_most(f"{case}: most sent over a fair share", max(sent) * 4 / sum(told), 1.25, detail)

    def replicas(self):
        trainer, urls = self.trainers[0], [url_of(host) for host in self.engines]
        cases = [{"transport": name} for name in TRANSPORTS] + [{"staged": True}, {"delta": True}]
        with self.serving(*([host] for host in self.engines)):
            for options in cases:
                one, four = (self.sync([trainer], each, **options) for each in (urls[:1], urls))
                name = ", ".join(f"`{key}={value!r}`" for key, value in options.items())
                case, ratio = f"{name}: time of four replicas over one", four.seconds / one.seconds
                if "delta" in options:  # So few bytes move that the cores are the limit.
                    self.row(case, f"{ratio:.2f} ({four}; one {one.seconds:.2f} s)")
                else:
                    self.at_most(case, ratio, 1.5, f"{four}; one {one.seconds:.2f} s")
                sent = [megabytes([each[trainer]]) for each in (four.sent, one.sent, four.first_sent)]
                self.row(f"{name}: the trainer's egress", "{} for four, {} for one; first sync {}".format(*sent))

    def route(self, case, trainers, url, lanes, warns=False):
        result = self.sync(trainers, [url], repeats=1)
        warned = any("over HTTP" in text for text in result.warned)
        met = set().union(*result.report.lanes) == lanes and (warned if warns else not result.warned)
        figure = f"{result}, {'a warning' if result.warned else 'no warning'}"
        self.row(f"`auto`: {case}", figure, " and ".join(sorted(lanes)) + ", with a warning" * warns, met)

    def routes(self):
        trainers, (front, far) = self.trainers[:2], self.engines[:2]
        fast, url = "nixl" if nixl.package() else "gloo", url_of(front)

        @contextlib.contextmanager
        def firewall(hosts):
            with contextlib.ExitStack() as stack:
                for trainer, host in itertools.product(trainers, hosts):
                    stack.enter_context(trainer.ignoring(host, PORT))
                yield

        with self.serving([front]):
            self.route("one host to another", trainers[:1], url, {fast})
            with firewall([front]):
                self.route("the trainer's ports are blocked", trainers[:1], url, {"bytes"}, warns=True)
            with front.without_route(trainers[0], PORT):
                self.route("the trainer is unreachable", trainers[:1], url, {"bytes"}, warns=True)
            self.route("two hosts, engine at 127.0.0.1", [front, far], f"http://127.0.0.1:{PORT}", {"shm", fast})
        with self.serving([front, far]):
            self.route("two hosts to two", trainers, url, {fast})
            with firewall([front, far]):
                self.route("two hosts to two, ports blocked", trainers, url, {"bytes"}, warns=True)
            with firewall([far]):
                self.route("two hosts to two, blocked for one", trainers, url, {"bytes", fast}, warns=True)
            case = "two hosts to two, engine at 127.0.0.1"
            self.route(case, [front, trainers[0]], f"http://127.0.0.1:{PORT}", {"shm", fast})

    def failure(self):
        """The second of four replicas loses its link in the middle of a sync, while it relays to the third."""
        urls, lost, lease = [url_of(host) for host in self.engines], self.engines[1], 5
        with self.serving(*([host] for host in self.engines)):
            for name in TRANSPORTS:
                options = {"bucket_bytes": self.options.bucket_mib << 20, "transport": name, "lease_seconds": lease}
                with self.group(self.trainers[:1], Trainer, self.shape, False) as ranks:
                    call(ranks, "connect", urls, options)
                    seconds = [call(ranks, "sync")[0].seconds for _ in range(2)][1]
                    call(ranks, "step", next(self.steps))
                    threading.Timer(seconds / 2, lost.ip, ["link set dev eth0 down"]).start()
                    started, states = time.perf_counter(), call(ranks, "failing_sync")[0]
                    figure = f"{time.perf_counter() - started:.1f} s with a lease of {lease} s; {', '.join(states)}"
                    call(ranks, "remove", urls[1])
                    call(ranks, "finish")
                lost.ip("link set dev eth0 up")
                self.row(f"`{name}`: a relay is cut off", figure, "the others commit", states.count("serving") == 3)


def main():
    parts = ["speed", "shares", "replicas", "routes", "failure"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts, help="by default, all")
    for name, default in {"mbit": 200, "layers": 2, "experts": 8, "bucket-mib": 8, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(parts)}")
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # A fork server is not told where this script lies.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the hosts are removed.
    names = [f"{role}{number}" for role in ("trainer", "engine") for number in range(4)]
    try:
        with network(names, options.mbit) as hosts, tempfile.TemporaryDirectory() as folder:
            bench = Bench(options, hosts, folder)
            print(f"Links of {options.mbit} Mbit/s, buckets of {options.bucket_mib} MiB, {bench.shape}")
            print(f"NIXL: {nixl.package() or 'not installed'}\n\n| Case | Measured | Target |\n|---|---|---|")
            for part in options.parts:
                getattr(bench, part)()
    except Unavailable as error:
        sys.exit(str(error))
    sys.exit(bool(bench.missed))


if __name__ == "__main__":
    main()
