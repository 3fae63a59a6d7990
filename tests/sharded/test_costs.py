"""Counts, not timings: memory, bytes between ranks, and collectives."""

import itertools
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import qrefit
from qrefit._manifest import Manifest
from qrefit._sharded import Ranks, ShardedSender
from tests.sharded import trainers
from tests.tiny_models import tiny_config

BUCKET_BYTES = 1 << 20


def _sender(format, experts, dim, bucket_bytes=BUCKET_BYTES):
    config = tiny_config(
        "qwen3_moe", num_experts=experts, hidden_size=512, num_attention_heads=8, num_key_value_heads=8
    )
    manifest = Manifest.resolve(config, qrefit.Recipe(format, format))
    tensors = {
        name.replace("{}.", "").replace("gate_proj", "gate_up_proj").removesuffix(".weight" * (entry.count > 1)): (
            torch.ones(entry.count, entry.shape[0] * (1 + ("gate" in name)), entry.shape[1])
            if entry.count > 1
            else torch.ones(entry.shape)
        )
        for entry in manifest.entries
        if "up_proj" not in (name := entry.name)
    }
    weights = trainers.distributed(tensors, trainers.mesh(4), lambda ndim: [Shard(dim if ndim == 3 else 0)])
    return ShardedSender(manifest, Ranks(dist.group.WORLD), [0], bucket_bytes), weights


def _drain(sender, weights, rank):
    buffers = [torch.empty(sender.buffer_size(0), dtype=torch.uint8) for _ in range(2 * (rank == 0))]
    return sum(1 for _ in sender.buckets(weights, itertools.cycle(buffers), 0))


def _peak(rank, format, dim):
    sender, weights = _sender(format, 24, dim)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        _drain(sender, weights, rank)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    assert sender.nbytes > 4 * BUCKET_BYTES
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize(("format", "dim"), [("fp8", 1), ("fp8", 2), ("nvfp4", 0)])
def test_no_rank_allocates_more_than_two_buckets(pool, format, dim):
    receiver, *others = pool.run(_peak, format, dim)
    assert BUCKET_BYTES < receiver <= 2 * BUCKET_BYTES and 0 < max(others) <= BUCKET_BYTES / 2


def _traffic(rank, format, experts):
    sender, weights = _sender(format, experts, 0, 1 << 30)
    _drain(sender, weights, rank)
    names = "all_reduce", "all_gather_object", "batch_isend_irecv"
    with ExitStack() as stack:
        spies = {name: stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names}
        launches = stack.enter_context(mock.patch("qrefit._kernels.quantize_into", wraps=qrefit._kernels.quantize_into))
        _drain(sender, weights, rank)
    operations = [each for call in spies["batch_isend_irecv"].call_args_list for each in call.args[0]]
    sent = sum(each.tensor.nbytes for each in operations if each.op is dist.isend)
    return Counter(
        {name: spy.call_count for name, spy in spies.items()}, launches=launches.call_count
    ), sent / sender.nbytes


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_only_quantized_bytes_travel_and_more_experts_need_no_more_calls(pool, format):
    few, many = (pool.run(_traffic, format, experts) for experts in (4, 16))
    assert [calls for calls, _ in few] == [calls for calls, _ in many]
    assert all(calls["batch_isend_irecv"] == calls["launches"] == 1 and calls.total() <= 10 for calls, _ in many)
    assert [share for _, share in many] == pytest.approx([0, 0.25, 0.25, 0.25], abs=0.005)
