"""The real `ShardedSource` on threads: any shard boundaries give the bytes of the unsharded sender."""

import itertools
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor.placement_types import _StridedShard

from qrefit._plan.boxes import Parcel, copy_box, lay_out, members_box, run_parts, within
from qrefit._plan.rounds import whole_layout
from qrefit._sender import Sender
from qrefit._sharded.placement import _spans
from qrefit._sharded.shards import Shard
from qrefit._sharded.source import ShardedSource
from qrefit._weights.scales import Handover
from tests.plan.cases import ALL_FORMATS, manifest_of, on_threads, random_layouts, sizes_of


class GivenShards(ShardedSource):
    """Takes its boxes as they are, since no DTensor has such edges."""

    def _read(self, handover):
        return handover.weights


def _parcels(source, weights, room):
    buffer = torch.empty(source.buffer_size(room), dtype=torch.uint8)
    return [Parcel(each.runs, each.data.clone()) for each in source.buckets(weights, itertools.repeat(buffer), room)]


def _assembled(manifest, parcels):
    runs, size = lay_out(manifest.entries, whole_layout(manifest.entries))
    data = torch.zeros(size, dtype=torch.uint8)
    for parcel in parcels:
        for run in parcel.runs:
            entry, whole = manifest.entries[run.entry], runs[run.entry]
            source, target = run_parts(entry, run, parcel.data), run_parts(entry, whole, data)
            copy_box(entry, source, run.box, run.box, target, whole.box)
    return data


def _assert_unsharded_bytes(manifest, layouts, room):
    entries, generator = manifest.entries, torch.Generator().manual_seed(0)
    values = [torch.randn(sizes_of(entry), generator=generator) for entry in entries]
    named = {
        e.member_name(i): member for e, stack in zip(entries, values, strict=True) for i, member in enumerate(stack)
    }
    expected = _assembled(manifest, _parcels(Sender(manifest), named, 1 << 22))

    def on_each_rank(ranks):
        shards = [
            Shard(index, box, values[index][within(box, members_box(entries[index], 0, entries[index].count))].clone())
            for index, box in layouts[ranks.rank]
        ]
        source = GivenShards(manifest, ranks)
        source.open(Handover(shards))
        return _parcels(source, shards, room), ranks.exchanged

    parcels, exchanged = zip(*on_threads(len(layouts), on_each_rank), strict=True)
    assert expected.any() and torch.equal(_assembled(manifest, itertools.chain(*parcels)), expected)
    return sum(exchanged)


@pytest.mark.parametrize("format", ALL_FORMATS)
@settings(max_examples=8)
@given(seed=st.integers(), ranks=st.integers(1, 5), room=st.sampled_from([20_000, 1 << 22]))
def test_any_boundaries_give_the_unsharded_bytes(format, seed, ranks, room):
    manifest = manifest_of(format)
    _assert_unsharded_bytes(manifest, random_layouts(Random(seed), manifest.entries, ranks), room)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_block_that_spans_two_boxes_of_one_rank_stays_there(format):
    manifest = manifest_of(format)
    halves = [
        (index, (*box[:-1], span))
        for index, box in whole_layout(manifest.entries)
        for span in ((0, 21), (21, box[-1][1]))
    ]
    assert _assert_unsharded_bytes(manifest, [[], halves], 1 << 22) == 0


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_replicas_give_the_unsharded_bytes(format):
    manifest = manifest_of(format)
    assert _assert_unsharded_bytes(manifest, [whole_layout(manifest.entries)] * 5, 1 << 22) == 0


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 5))
def test_spans_are_those_that_pytorch_cuts(size, factor, chunks):
    theirs, _ = _StridedShard(0, split_factor=factor)._split_tensor(torch.arange(size), chunks, with_padding=False)
    for index, expected in enumerate(theirs):
        (spans,) = _spans((size,), ((0, factor, chunks, index),))
        assert [place for span in spans for place in range(*span)] == expected.tolist()
