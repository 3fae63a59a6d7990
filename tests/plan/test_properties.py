"""What holds for every plan, whatever the shards, the buckets and the needs."""

import itertools
import math
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qrefit._manifest.entry import Entry
from qrefit._plan.boxes import Parcel, block_of, cut, extent, members_box, run_parts
from qrefit._plan.estimate import even_layouts, fsdp2_splits
from qrefit._plan.rounds import plan_rounds, runs_of
from qrefit._plan.tiles import Uncovered, plan_tiles
from qrefit._plan.traffic import Traffic, count_traffic
from qrefit._sharded.source import _Round
from tests.plan.cases import ALL_FORMATS, BUCKET_BYTES, manifest_of, random_layouts, random_share, sizes_of

plans = given(format=st.sampled_from(ALL_FORMATS), seed=st.integers(), ranks=st.integers(1, 6), room=BUCKET_BYTES)


def _planned(format, seed, ranks, room):
    manifest = manifest_of(format)
    layouts = random_layouts(Random(seed), manifest.entries, ranks)
    tiles = plan_tiles(manifest.entries, layouts)
    # With blocks of one row, the smallest bucket would make thousands of rounds.
    room = room if format == "fp8" else max(room, 8_000)
    return manifest.entries, layouts, tiles, plan_rounds(manifest, tiles, room), room


def _counts(entries, boxes):
    """How many of the boxes have each value."""
    counts = [np.zeros(sizes_of(entry), dtype=np.int8) for entry in entries]
    for index, box in boxes:
        counts[index][tuple(slice(*span) for span in box)] += 1
    return counts


def _inside(box, outer):
    return all(low <= start < stop <= high for (start, stop), (low, high) in zip(box, outer, strict=True))


@settings(max_examples=25)
@plans
def test_every_needed_byte_arrives_once_and_traffic_counts_it(format, seed, ranks, room):
    entries, _, tiles, rounds, _ = _planned(format, seed, ranks, room)
    shares = [random_share(Random(seed + number), entries) for number in (1, 2)]
    sent, received = [0] * ranks, []
    for share in shares:
        arrived, before = [], sum(sent)
        for round, rank in itertools.product(rounds, range(ranks)):
            runs, size = runs_of(entries, round, rank)
            parcel = cut(entries, Parcel(runs, torch.empty(size, dtype=torch.uint8)), share)
            for run in parcel.runs:
                arrived.append((run.entry, run.box))
                sent[rank] += sum(part.nbytes for part in run_parts(entries[run.entry], run, parcel.data).values())
        needed = [(index, box) for index, need in share.items() for box in itertools.product(*need)]
        assert all(map(np.array_equal, _counts(entries, arrived), _counts(entries, needed)))
        received.append(sum(sent) - before)
    # Each run has a member's two scalars, so the tiles are counted as the rounds have cut them.
    split = {index: [tile for round in rounds for tile in round if tile.entry == index] for index in tiles}
    traffic = count_traffic(entries, split, ranks, [*shares, dict(shares[0])])
    assert (traffic.sent, traffic.received) == (sent, [*received, received[0]])
    for uncut, cut_up in zip(count_traffic(entries, tiles, ranks, shares).received, received, strict=True):
        assert cut_up == uncut or (format == "nvfp4" and cut_up > uncut and (cut_up - uncut) % 8 == 0)


@settings(max_examples=40)
@plans
def test_tiles_are_whole_blocks_made_of_what_their_ranks_hold(format, seed, ranks, room):
    entries, layouts, _, rounds, _ = _planned(format, seed, ranks, room)
    pieces = []
    for tile in itertools.chain(*rounds):
        entry = entries[tile.entry]
        for (start, stop), step, size in zip(tile.box, block_of(entry), sizes_of(entry), strict=True):
            assert start % step == 0 and (stop % step == 0 or stop == size)
        for rank, box in tile.fragments or [(tile.owner, tile.box)]:
            assert _inside(box, tile.box)
            assert any(index == tile.entry and _inside(box, held) for index, held in layouts[rank])
            pieces.append((tile.entry, box))
    assert all((counts == 1).all() for counts in _counts(entries, pieces))


@settings(max_examples=40)
@plans
def test_buckets_fit_and_layers_stay_in_order(format, seed, ranks, room):
    entries, _, _, rounds, room = _planned(format, seed, ranks, room)
    layers = [entries[tile.entry].layer for round in rounds for tile in round]
    assert layers == sorted(layers) and all(rounds)
    for round in rounds:
        assert len({entries[tile.entry].layer for tile in round}) == 1 or sum(tile.nbytes for tile in round) <= room
        for rank in range(ranks):
            runs, size = runs_of(entries, round, rank)
            if size > room:
                ((index, box, _),) = runs
                assert extent(box)[0] == 1 and extent(box)[1] <= block_of(entries[index])[1]


@settings(max_examples=20)
@plans
def test_traffic_counts_the_seams_that_ranks_exchange(format, seed, ranks, room):
    entries, _, tiles, rounds, _ = _planned(format, seed, ranks, room)
    wide = [Entry(entry.name, entry.shape, entry.dtype, entry.count) for entry in entries]
    for rank, counted in enumerate(count_traffic(entries, tiles, ranks, []).seams):
        exchanged = 0
        for round in (_Round(entries, wide, each, rank) for each in rounds):
            leaving = [
                run for run in round.packed if any(to.start <= run.offset < to.stop for to in round.sends.values())
            ]
            exchanged += sum(2 * math.prod(extent(run.box)) for run in leaving)
        assert counted == exchanged


@settings(max_examples=60)
@given(
    format=st.sampled_from(ALL_FORMATS),
    shards=st.sampled_from([1, 2, 4, 8]),
    replicas=st.integers(2, 9),
    experts=st.integers(1, 5),
    layers=st.sampled_from([1, 7]),
)
def test_replicas_are_balanced_in_every_layer(format, shards, replicas, experts, layers):
    shapes = [((7168, 2048), experts * shards), ((8192, 1024), 1), ((7168,), 1)]
    entries = [
        Entry(f"{layer}.{shape}", shape, torch.bfloat16, count, format=format if shape[1:] else None)
        for layer in range(layers)
        for shape, count in shapes
    ]
    ranks = shards * replicas
    tiles = plan_tiles(entries, even_layouts(entries, ranks, lambda entry: fsdp2_splits(entry, shards)))
    for first in range(0, len(entries), len(shapes)):
        layer = {index: tiles[index] for index in range(first, first + len(shapes))}
        sent = count_traffic(entries, layer, ranks, [{i: tuple(zip(_whole(entries[i]))) for i in layer}]).sent
        assert max(sent) <= 1.25 * sum(sent) / ranks


def _whole(entry):
    return members_box(entry, 0, entry.count)


def test_a_gap_or_a_double_is_named():
    entries = [Entry("w", (8, 4), torch.bfloat16)]
    top = (0, ((0, 1), (0, 5), (0, 4)))
    with pytest.raises(Uncovered, match=r"w\[5:8, 0:4\]"):
        plan_tiles(entries, [[top], [top]])
    with pytest.raises(Uncovered, match="w comes twice") as caught:
        plan_tiles(entries, [[], [top, (0, _whole(entries[0]))]])
    assert caught.value.rank == 1


def test_the_busiest_link_sets_the_time():
    assert Traffic([10**9, 0], [10**9, 0], [10**9]).seconds(8) == 2
    assert Traffic([10**9, 10**9], [0, 0], [3 * 10**9]).seconds(8) == 3
