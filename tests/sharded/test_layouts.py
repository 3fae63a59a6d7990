"""However the weights are spread over four ranks, an engine ends with the bytes of a cold load."""

from collections.abc import Iterator

import pytest
import torch
import torch.distributed as dist

import qrefit
from qrefit._manifest import Manifest
from qrefit._sender import Sender
from qrefit._sharded import Ranks, ShardedSender
from tests.http_engine import serving
from tests.live import differing, live_bytes
from tests.sharded import trainers
from tests.sharded.trainers import LAYOUTS, connect, differences
from tests.tiny_models import tiny_model

FORMATS = ("fp8", "mxfp8", "mxfp4", "nvfp4")
RECIPE = qrefit.Recipe("fp8", "nvfp4")


def _refit(rank, layout):
    """Each rank has the engine of one format."""
    recipes = [qrefit.Recipe(format, format) for format in FORMATS]
    engine, weights = trainers.reused_engine(recipes[rank]), None
    assert differences(engine, recipes[rank], 1) and any(name.endswith("scale") for name in engine.live_tensors())
    for receiver, recipe in enumerate(recipes):
        weights = LAYOUTS[layout](1) if weights is None or isinstance(weights, Iterator) else weights
        with connect(engine if rank == receiver else None) as link:
            assert link.recipe == recipe
            link.sync(weights)
    return differences(engine, recipes[rank], 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sync_equals_a_cold_load_in_every_format(pool, layout):
    assert pool.run(_refit, layout) == [[]] * 4


def _contents(manifest, buckets):
    return {
        (index, first + member, name): part[member].reshape(-1).view(torch.uint8).numpy().tobytes()
        for bucket in buckets
        for index, first, count, offset in bucket.runs
        for name, part in manifest.entries[index].views(bucket.buffer[: bucket.nbytes], offset, count).items()
        for member in range(count)
    }


def _buckets(rank, bucket_bytes):
    manifest = Manifest.resolve(trainers.folder(1), RECIPE)
    sharded, plain = ShardedSender(manifest, Ranks(dist.group.WORLD), [1, 3], bucket_bytes), Sender(manifest)
    size = sharded.buffer_size(bucket_bytes)
    assert sharded.nbytes == plain.nbytes
    ours, theirs = (
        list(sender.buckets(weights, iter(lambda: torch.zeros(size, dtype=torch.uint8), None), size))
        for sender, weights in ((sharded, LAYOUTS["rows and columns"](1)), (plain, trainers.model(1)))
    )
    if rank in (1, 3):
        assert [(bucket.runs, bucket.nbytes) for bucket in ours] == [(bucket.runs, bucket.nbytes) for bucket in theirs]
        assert _contents(manifest, ours) == _contents(manifest, theirs)
    return len(ours)


@pytest.mark.parametrize("bucket_bytes", [1, 300_000, 1 << 30])
def test_receivers_get_the_buckets_of_the_unsharded_sender(pool, bucket_bytes):
    first, second, third, fourth = pool.run(_buckets, bucket_bytes)
    assert first == third == 0 < second == fourth


def _several_engines(rank):
    engines = [trainers.engine(RECIPE) for _ in range((2, 0, 0, 1)[rank])]
    with (
        serving(engines[0] if engines else None) as server,
        connect([server.url, *engines[1:]] if engines else None, RECIPE) as link,
    ):
        model = LAYOUTS["fsdp"](1)
        before = link.verify(model)
        assert all(differences(engine, RECIPE, 0) == [] for engine in engines)
        reports = link.sync(model), link.sync(model, version=7)
        assert all(differences(engine, RECIPE, 1) == [] and engine.version == 7 for engine in engines)
        return before, reports, link.verify(model)


def test_several_ranks_have_engines_and_all_get_one_result(pool):
    first, *others = pool.run(_several_engines)
    assert others == [first] * 3
    before, reports, after = first
    assert before and not after and [report.version for report in reports] == [1, 7]
    assert sum(reports[0].phases[phase] for phase in ("quantize", "wait", "commit")) == pytest.approx(
        reports[0].seconds
    )


def _subgroups(rank):
    columns, seed = trainers.mesh(2, 2)["outer"], 1 + rank % 2
    engine = trainers.engine(RECIPE) if rank >= 2 else None
    with connect(engine, group=columns.get_group()) as link:
        weights = trainers.fsdp(trainers.model(seed), columns).state_dict()
        link.sync(weights)
        if rank >= 2:
            weights["no.such.weight"] = torch.ones(1)
        with pytest.raises(qrefit.SyncError, match=f"^On rank {2 + rank % 2}: no.such.weight is not"):
            link.sync(weights)
    return engine and differences(engine, RECIPE, seed)


def test_two_subgroups_sync_side_by_side(pool):
    assert pool.run(_subgroups) == [None, None, [], []]


def _changing_layouts(rank):
    engine = trainers.engine(RECIPE) if rank == 0 else None
    with connect(engine) as link:
        for seed, layout in enumerate(("fsdp", "own experts", "plain on one rank"), 1):
            link.sync(LAYOUTS[layout](seed % 2))
            assert engine is None or differences(engine, RECIPE, seed % 2) == []


def test_the_layout_may_change_between_syncs(pool):
    pool.run(_changing_layouts)


def _family(rank, family, recipe, folder):
    engine = qrefit.EmbeddedEngine(folder / "0", recipe, device="cpu") if rank == 0 else None
    state = trainers.distributed(tiny_model(family, 1).state_dict(), trainers.mesh(4), lambda _: [trainers.Shard(0)])
    with connect(engine) as link:
        link.sync(state)
    return engine and differing(
        live_bytes(engine), live_bytes(qrefit.EmbeddedEngine(folder / "1", recipe, device="cpu"))
    )


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_5_moe"])
def test_tied_weights_float32_buffers_and_convolutions(pool, family, tmp_path):
    for seed in range(2):
        tiny_model(family, seed).save_pretrained(tmp_path / str(seed))
    assert pool.run(_family, family, qrefit.Recipe("nvfp4", "fp8"), tmp_path) == [[], None, None, None]


def _frozen(rank):
    recipe = qrefit.Recipe("mxfp8", "mxfp4", frozen=["lm_head"])
    engine = trainers.engine(recipe) if rank == 0 else None
    with connect(engine) as link:
        link.sync(LAYOUTS["fsdp"](1))
    return engine and differences(engine, recipe, 1)


def test_frozen_tensors_are_not_sent(pool):
    assert pool.run(_frozen)[0] == ["lm_head.weight"]


def _lora(rank):
    import peft

    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        return peft.get_peft_model(trainers.model(1), config, autocast_adapter_dtype=False)

    engine, model = trainers.engine(RECIPE) if rank == 0 else None, adapted()
    trainers.fsdp(model.base_model.model)
    with connect(engine) as link, pytest.warns(UserWarning, match="gathered in full precision"):
        link.sync(model)
    if engine is not None:
        with qrefit.connect(engine) as link:
            assert link.verify(adapted().merge_and_unload()) == [] != link.verify(trainers.model(1))


def test_adapters_are_merged(pool):
    pytest.importorskip("peft")
    pool.run(_lora)
