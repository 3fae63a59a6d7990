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
from qrefit._sharded.ranks import Ranks
from qrefit._sharded.source import ShardedSource
from qrefit._weights.scales import Handover
from tests.sharded import trainers
from tests.tiny_models import tiny_config

BUCKET_BYTES = 1 << 20


def _source(format, experts, dim):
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
    return ShardedSource(manifest, Ranks(dist.group.WORLD)), weights


def _drain(source, weights, bucket_bytes):
    """The bytes of this rank's buckets."""
    source.open(Handover(weights))
    buffers = [torch.empty(source.buffer_size(bucket_bytes), dtype=torch.uint8) for _ in range(2)]
    return sum(len(bucket.data) for bucket in source.buckets(weights, itertools.cycle(buffers), bucket_bytes))


def _peak(rank, format, dim):
    source, weights = _source(format, 64, dim)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        assert _drain(source, weights, BUCKET_BYTES) > 3 * BUCKET_BYTES
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize(("format", "dim", "buckets"), [("fp8", 1, 4), ("fp8", 2, 3), ("nvfp4", 0, 2.1)])
def test_a_rank_allocates_two_buckets_and_room_for_its_seams(pool, format, dim, buckets):
    assert all(BUCKET_BYTES < peak <= buckets * BUCKET_BYTES for peak in pool.run(_peak, format, dim))


def _traffic(rank, format, experts):
    source, weights = _source(format, experts, 0)
    _drain(source, weights, 1 << 30)
    names = "all_reduce", "all_gather_object", "batch_isend_irecv"
    with ExitStack() as stack:
        spies = {name: stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names}
        launches = stack.enter_context(mock.patch("qrefit._kernels.quantize_into", wraps=qrefit._kernels.quantize_into))
        sent = _drain(source, weights, 1 << 30)
    return Counter({name: spy.call_count for name, spy in spies.items()}, launches=launches.call_count), sent


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_no_weights_travel_between_ranks_and_more_experts_need_no_more_calls(pool, format):
    few, many = (pool.run(_traffic, format, experts) for experts in (4, 16))
    assert [calls for calls, _ in few] == [calls for calls, _ in many]
    assert all(calls["all_reduce"] == calls.total() - 1 <= 6 and calls["launches"] == 1 for calls, _ in many)
    assert len({sent for _, sent in many}) == 1
