"""Syncs into real SGLang with several ranks, from one trainer rank and from FSDP2 ranks over NCCL.

    python benchmarks/ranks.py fp8:1 fp8:4 fp8:4:2 nvfp4:4:2 --layers 6

Each case is a format, the engine's tensor-parallel ranks, and the trainer's ranks. With several engine ranks, experts
are spread over them. All engines start together, and then take turns. With `--check`, several trainer ranks hold a
real transformers model under FSDP2 and QAT, and `link.check` runs too. It needs SGLang 1.0.1. Ranks that have to share
a GPU each need an NCCL_HOSTID of their own.
"""

import argparse
import json
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
from http_sync import run_server
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import qrefit
from qrefit._bench.model import Shape, usual_recipe
from qrefit._bench.sync import measure_sync
from qrefit._manifest.architecture import meta_model
from qrefit._selftest.model import small_engine
from qrefit.engines.sglang import launch_args


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def await_server(url, server):
    while server.is_alive():
        try:
            return qrefit.connect(url).close()
        except qrefit.SyncError:
            time.sleep(1)
    raise SystemExit(f"The server at {url} has ended.")


def sharded_model(folder, recipe):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    qrefit.enable_qat(model, recipe)
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model.eval()


def train(rank, ranks, port, url, case, folder, options, turn):
    meta_model(Shape(1).config())  # Its imports take seconds, which need not wait for this case's turn.
    turn.wait()
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if ranks > torch.cuda.device_count():
        os.environ["NCCL_HOSTID"] = f"trainer-{rank}"
    group = None
    if ranks > 1:
        dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
        group = dist.group.WORLD
    with qrefit.connect(None if rank else url, group=group, transport=options.transport) as link:
        checks = options.check and ranks > 1
        if checks:
            weights = sharded_model(folder, link.recipe)
        else:
            weights = Shape(options.layers).weights(torch.device("cuda"), stacked=True)
            if ranks > 1:
                mesh = dist.init_device_mesh("cuda", (ranks,))
                weights = {
                    name: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for name, t in weights.items()
                }
        result, report = measure_sync(link, weights), link.sync(weights)
        figures = {"seconds": result.seconds, "spread": result.spread, "pause": result.pause_seconds}
        figures |= {"phases": result.phases, "bytes": report.bytes_sent, "by_rank": report.bytes_by_rank}
        figures |= {"lanes": sorted(set().union(*report.lanes)), "differing": link.verify(weights)}
        if rank == 0:
            print(case, json.loads(json.dumps(figures), parse_float=lambda x: round(float(x), 4)), flush=True)
        if checks and (found := link.check(weights)) and rank == 0:
            print(case, found, flush=True)
    if ranks > 1:
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", help="format:engine ranks[:trainer ranks]")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--check", action="store_true")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    cases = [(case, *[*case.split(":"), 1][:3]) for case in options.cases]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        Path(folder, "config.json").write_text(json.dumps(Shape(options.layers).config()))
        servers = {}
        for format, size in dict.fromkeys((format, size) for _, format, size, _ in cases):
            flags = small_engine(cpu=False) | {"load_format": "dummy", "port": free_port()}
            flags |= {"tp_size": int(size), "ep_size": int(size), "disable_custom_all_reduce": True}
            flags |= {"log_level": "error", "mem_fraction_static": 0.95, "nccl_port": free_port()}
            server = context.Process(target=run_server, args=(launch_args(folder, usual_recipe(format), **flags),))
            server.start()
            running.callback(os.killpg, server.pid, signal.SIGKILL)
            servers[format, size] = f"http://127.0.0.1:{flags['port']}", server
        turns = []
        for case, format, size, ranks in cases:
            arguments = int(ranks), free_port(), servers[format, size][0], case, folder, options, context.Event()
            trainers = [context.Process(target=train, args=(rank, *arguments)) for rank in range(int(ranks))]
            for trainer in trainers:
                trainer.start()
                running.callback(trainer.kill)
            turns.append((arguments[-1], trainers))
        for url, server in servers.values():
            await_server(url, server)
        for turn, trainers in turns:
            turn.set()
            for trainer in trainers:
                trainer.join()


if __name__ == "__main__":
    main()
