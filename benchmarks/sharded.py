"""Bytes between the ranks of an FSDP2 trainer, and their memory: the sharded sender beside gather-then-quantize.

    python benchmarks/sharded.py [--ranks 4] [--layers 2] [--experts 32] [--bucket-mib 32]

The ranks are Gloo processes on this host. Every method ends with the model's buckets in rank 0's two buffers, so no
engine's work is counted. Bytes are what the kernel's TCP counters say that the ranks received. Memory is the peak of
PyTorch's allocator during a sync, which starts with the shards already in place. It needs Linux.
"""

import argparse
import itertools
import os
import socket
import stat
import struct
import tempfile
import time
from contextlib import suppress

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
import xxhash
from torch.distributed.fsdp import fully_shard

import qrefit
from qrefit._manifest import Manifest
from qrefit._sender import Sender
from qrefit._sharded import Ranks, ShardedSender

_BYTES_RECEIVED = 128  # Where `tcpi_bytes_received` is in Linux's `struct tcp_info`.


def received():
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as each:
                    info = each.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 256)
                total += struct.unpack_from("Q", info, _BYTES_RECEIVED)[0]
    return total


def sharded_model(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(dist.get_rank())
    for weight in model.to_empty(device="cpu").parameters():
        weight.detach().to_local().normal_(0, 0.02)
    return model


def gathered_on_all(model):
    return ((name, weight.detach().full_tensor()) for name, weight in model.named_parameters())


def gathered_on_first(model):
    """The least that gather-then-quantize can move. All shards here are even."""
    for name, weight in model.named_parameters():
        whole = torch.empty(weight.shape, dtype=weight.dtype) if dist.get_rank() == 0 else None
        parts = None if whole is None else list(whole.chunk(dist.get_world_size()))
        dist.gather(weight.detach().to_local(), parts, 0)
        yield name, whole


def sync(sender, weights, bucket_bytes):
    """Returns a digest of every part of every matrix on rank 0, which does not depend on how buckets are cut."""
    first, digest = dist.get_rank() == 0, 0
    if not first and not isinstance(sender, ShardedSender):
        return sum(0 for _ in weights)
    buffers = [torch.empty(sender.buffer_size(bucket_bytes), dtype=torch.uint8) for _ in range(2 * first)]
    for bucket in sender.buckets(weights, itertools.cycle(buffers), bucket_bytes):
        for index, start, count, offset in bucket.runs:
            for part in sender._index.manifest.entries[index].views(bucket.buffer, offset, count).values():
                for member, array in enumerate(part.reshape(count, -1).view(torch.uint8).numpy(), start):
                    digest += xxhash.xxh3_64_intdigest(array, seed=index << 16 | member)
    return digest


def measure(sender, weights, bucket_bytes):
    """The digest, and for each rank the bytes received, the peak and the CPU time. The first sync makes the plan."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        sync(sender, weights(), bucket_bytes)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0))
    before = received()
    dist.barrier()
    started = time.process_time()
    digest = sync(sender, weights(), bucket_bytes)
    seconds = time.process_time() - started
    dist.barrier()
    return digest, Ranks(dist.group.WORLD).gather((received() - before, peak, seconds))


def on_each_rank(rank, arguments, config, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=arguments.ranks)
    model, bucket_bytes = sharded_model(config), arguments.bucket_mib << 20
    show = print if rank == 0 else lambda *_, **__: None
    size = sum(weight.numel() for weight in model.parameters()) * 2
    show(f"{size / 2**20:.0f} MiB in BF16, {arguments.ranks} ranks, buckets of {arguments.bucket_mib} MiB\n")
    show("| Format | Method | MiB moved | Times the sharded | Peak MiB, rank 0 | Peak MiB, others | CPU s, rank 0 |")
    show("|---|---|--:|--:|--:|--:|--:|")
    for format in ("fp8", "mxfp8", "mxfp4", "nvfp4"):
        manifest = Manifest.resolve(config, qrefit.Recipe(format, format))
        methods = {
            "sharded": (ShardedSender(manifest, Ranks(dist.group.WORLD), [0], bucket_bytes), lambda: model),
            "gather to rank 0": (Sender(manifest), lambda: gathered_on_first(model)),
            "full_tensor()": (Sender(manifest), lambda: gathered_on_all(model)),
        }
        results = {name: measure(*method, bucket_bytes) for name, method in methods.items()}
        assert len({digest for digest, _ in results.values()}) == 1, "The methods give different bytes."
        least = sum(moved for moved, _, _ in results["sharded"][1])
        for name, (_, ranks) in results.items():
            moved, peaks, seconds = zip(*ranks, strict=True)
            cells = f"{sum(moved) / 2**20:.1f} | {sum(moved) / least:.2f}"
            memory = f"{peaks[0] / 2**20:.0f} | {max(peaks[1:]) / 2**20:.0f}"
            show(f"| {format} | {name} | {cells} | {memory} | {seconds[0]:.2f} |", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4, choices=(2, 4, 8, 16))
    for name, default in (("--layers", 2), ("--experts", 32), ("--bucket-mib", 32)):
        parser.add_argument(name, type=int, default=default)
    arguments = parser.parse_args()
    if arguments.experts % arguments.ranks:
        parser.error("--experts must be a multiple of --ranks")
    # The matrices of Qwen3-30B-A3B. Its embeddings are 2% of it, and the small vocabulary keeps them near that.
    config = transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        hidden_size=2048,
        moe_intermediate_size=768,
        head_dim=128,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_hidden_layers=arguments.layers,
        num_experts=arguments.experts,
        vocab_size=1792,
        dtype="bfloat16",
    )
    mp.set_forkserver_preload(["__main__", "transformers.models.qwen3_moe.modeling_qwen3_moe"])
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(
            on_each_rank, (arguments, config, f"{folder}/store"), arguments.ranks, start_method="forkserver"
        )


if __name__ == "__main__":
    main()
