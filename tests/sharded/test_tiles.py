"""The geometry alone, in one process: any shard boundaries, against PyTorch's own cuts and the unsharded sender."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor.placement_types import _StridedShard

from qrefit import Recipe
from qrefit._manifest import Manifest
from qrefit._manifest.entry import Entry
from qrefit._sender import Sender
from qrefit._sender.collector import Index
from qrefit._sharded.placement import _spans
from qrefit._sharded.plan import Plan
from qrefit._sharded.shards import Shard, within
from qrefit._sharded.workspace import Workspace

SHAPE = (3, 300, 160)


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 5))
def test_spans_are_those_that_pytorch_cuts(size, factor, chunks):
    theirs, _ = _StridedShard(0, split_factor=factor)._split_tensor(torch.arange(size), chunks, with_padding=False)
    for index, expected in enumerate(theirs):
        (spans,) = _spans((size,), ((0, factor, chunks, index),))
        assert [place for span in spans for place in range(*span)] == expected.tolist()


def _edges(size):
    return st.sets(st.integers(1, size - 1), max_size=2).map(
        lambda cuts: list(itertools.pairwise([0, *sorted(cuts), size]))
    )


def _deliver(workspaces, rounds, outgoing, incoming):
    for rank, round in enumerate(rounds):
        assert set(getattr(round, incoming)) == {
            peer for peer, other in enumerate(rounds) if rank in getattr(other, outgoing)
        }
        for peer, where in getattr(round, outgoing).items():
            workspaces[peer].memory[getattr(rounds[peer], incoming)[rank]] = workspaces[rank].memory[where]


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "mxfp4", "nvfp4", None])
@settings(max_examples=12)
@given(edges=st.tuples(*map(_edges, SHAPE)), ranks=st.integers(1, 5), room=st.sampled_from([20_000, 1 << 22]))
def test_any_boundaries_give_the_unsharded_bytes(format, edges, ranks, room):
    rule = {"fp8": "amax", "mxfp8": "round_up", "mxfp4": "even", "nvfp4": "amax"}.get(format)
    entry = Entry("w.{}", SHAPE[1:], torch.bfloat16, SHAPE[0], format=format, rule=rule)
    manifest, whole = Manifest((entry,), Recipe()), torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    index, size = Index(manifest, with_frozen=False), entry.nbytes()
    boxes, everything = list(itertools.product(*edges)), tuple((0, length) for length in SHAPE)
    shards = [
        [Shard(0, box, whole[within(box, everything)].clone()) for box in boxes[rank::ranks]] for rank in range(ranks)
    ]
    layouts = [[(0, shard.box) for shard in own] for own in shards]
    plans = [Plan(index, layouts, rank, [0], size, room) for rank in range(ranks)]
    workspaces = [Workspace(index, own, plan.workspace, whole.device) for own, plan in zip(shards, plans, strict=True)]
    for workspace, plan in zip(workspaces, plans, strict=True):
        workspace.measure(plan.buckets[0][1])
    amax = torch.stack([workspace.amax for workspace in workspaces]).amax(0)
    ours, theirs = torch.zeros(2, size, dtype=torch.uint8)
    for rounds in zip(*(plan.buckets[0][1] for plan in plans), strict=True):
        for workspace, round in zip(workspaces, rounds, strict=True):
            workspace.amax.copy_(amax)
            workspace.pack(round)
        _deliver(workspaces, rounds, "seams_out", "seams_in")
        for workspace, round in zip(workspaces, rounds, strict=True):
            workspace.quantize(round)
        _deliver(workspaces, rounds, "sends", "receives")
        for copy in rounds[0].copies:
            copy.run(workspaces[0].memory, ours)
    list(Sender(manifest).buckets({f"w.{member}": matrix for member, matrix in enumerate(whole)}, iter([theirs]), size))
    stop = entry.offsets(0, entry.count).get("input_scale")
    assert theirs.any() and torch.equal(ours[:stop], theirs[:stop])


def test_even_shards_need_no_copy_for_each_rank():
    entry = Entry("w", (4096, 256), torch.bfloat16, format="mxfp8", rule="round_up")
    layouts = [[(0, ((0, 1), (64 * rank, 64 * rank + 64), (0, 256)))] for rank in range(64)]
    plan = Plan(Index(Manifest((entry,), Recipe()), with_frozen=False), layouts, 0, [0], entry.nbytes(), 1 << 30)
    ((_, (round,)),) = plan.buckets
    assert len(round.receives) == 63 and len(round.copies) == 2
