"""A sharded link with QAT, with staged, delta and background syncs, and in the example."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import qrefit
from tests import drafts
from tests.link.test_drafts import draft
from tests.sharded import trainers
from tests.sharded.trainers import LAYOUTS, connect, differences
from tests.tiny_models import tiny_model
from tests.trainers import engine_scales, logprobs, tokens

NVFP4 = qrefit.Recipe("nvfp4", "nvfp4")
RECIPE = qrefit.Recipe("fp8", "mxfp4")


def _with_qat():
    model = trainers.model(1)
    qrefit.enable_qat(model, NVFP4)
    return model


def _scales(rank, form):
    model, engine = trainers.fsdp(_with_qat()), trainers.engine(NVFP4) if rank == 0 else None
    plain = _with_qat()

    def observe(each, seed):
        with torch.no_grad():
            each(inputs_embeds=torch.randn(1, 4, 160, generator=torch.Generator().manual_seed(seed)).bfloat16())
        if seed == 2:
            each._qrefit_scales.sites[1].observe(torch.full((1, 16), 5000.0))

    observe(model, rank)
    for seed in range(4):
        observe(plain, seed)
    with connect(engine) as link:
        weights = model if form == "module" else model.state_dict()
        link.sync(weights)
        assert link.verify(weights) == []
    assert model._qrefit_scales.state().in_use == plain._qrefit_scales.state().proposed
    with torch.no_grad():
        ours = logprobs(model, tokens())
    if engine is not None:
        assert max(engine_scales(engine).values()) == 2 and torch.equal(ours, engine.logprobs(tokens()))


@pytest.mark.parametrize("form", ["module", "state_dict"])
def test_all_ranks_adopt_the_largest_activation_scales(pool, form):
    pool.run(_scales, form)


def _scales_of_stages(rank):
    model, engine = _with_qat(), trainers.engine(NVFP4) if rank == 0 else None
    scales = model._qrefit_scales
    scales.sites = [site for site in scales.sites if f"layers.{rank // 2}." in site.names[0]]
    for site in scales.sites:
        site.observe(torch.full((1, 16), 2688.0 * 2**rank))
    with connect(engine) as link:
        link.sync({name: t for name, t in model.state_dict().items() if f"layers.{1 - rank // 2}." not in name})
    assert set(scales.state().in_use.values()) == {rank | 1}
    return engine and {(name.split(".")[2], scale) for name, scale in engine_scales(engine).items()}


def test_pipeline_stages_each_bring_their_own_scales(pool):
    assert pool.run(_scales_of_stages)[0] == {("0", 2.0), ("1", 8.0)}


def _other_qat(rank):
    refused = pytest.raises(qrefit.SyncError, match=r"^On rank 3: The model's QAT")
    with connect(trainers.engine(RECIPE) if rank == 3 else None) as link, refused as caught:
        link.sync(_with_qat())
    return str(caught.value)


def test_qat_with_another_recipe_is_refused_on_all(pool):
    assert [text.count("Nothing changed") for text in pool.run(_other_qat)] == [1] * 4


def _staged(rank, options):
    engine, reports = trainers.engine(RECIPE) if rank % 2 else None, []
    with connect(engine, **options) as link:
        for seed in (1, 1, 0):
            reports.append(link.sync(LAYOUTS["fsdp"](seed)))
            assert engine is None or differences(engine, RECIPE, seed) == []
    return reports


@pytest.mark.parametrize("mode", ["staged", "delta"])
def test_staged_and_delta_syncs(pool, mode):
    reports, *others = pool.run(_staged, {mode: True})
    assert others == [reports] * 3
    assert (reports[1].bytes_sent < reports[0].bytes_sent / 100) == (mode == "delta")


def _background(rank):
    engine = trainers.engine(RECIPE) if rank % 2 else None
    with connect(engine, staged=True) as link:
        weights = LAYOUTS["fsdp state_dict"](1)
        future = link.sync_async(weights)
        for tensor in weights.values():
            tensor.to_local().fill_(torch.nan if rank == 2 else 0)
        dist.barrier()
        report = future.result()
        assert engine is None or differences(engine, RECIPE, 1) == []
        with pytest.raises(qrefit.SyncError, match=r"^On rank 2: .* holds NaN"):
            link.sync_async(weights)
        with mock.patch.object(type(engine._receiver) if rank == 3 else mock.Mock(), "vote", side_effect=OSError("no")):
            error = link.sync_async(LAYOUTS["fsdp"](0)).exception()
        link.sync_async(LAYOUTS["fsdp"](0))
    assert engine is None or (engine.version == 3 and differences(engine, RECIPE, 0) == [])
    return report, str(error)


def test_a_sync_in_the_background(pool):
    first, *others = pool.run(_background)
    assert others == [first] * 3 and first[0].version == 1 and first[1].startswith("On rank 3: ")


def _joining(rank):
    engines = [trainers.engine(RECIPE) for _ in range(2)] if rank == 0 else [None]
    with connect(engines[0]) as link:
        if rank == 0:
            link.add(engines[1])
            link.remove(engines[0])
        else:
            with pytest.raises(qrefit.QrefitError, match="engine=None"):
                link.add("an engine")
        link.sync(LAYOUTS["fsdp"](1))
    return engines[0] and [differences(engine, RECIPE, seed) for seed, engine in enumerate(engines)]


def test_an_engine_joins_and_another_leaves(pool):
    assert pool.run(_joining)[0] == [[], []]


def _example(rank):
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fsdp2.py"))["train"]
    return train(trainers.folder(0), torch.device("cpu"), steps=2)


def test_the_example(pool):
    assert pool.run(_example) == [[]] * 4


def _with_drafts(rank, options):
    live = drafts.engine(tiny_model("qwen3_moe").config, draft(0)) if rank == 0 else None
    with connect(live, **options) as link:
        for seed, sent, kept in ((0, 1, 1), (1, None, 1), (0, 2, 2)):
            weights = dict(qrefit.export(tiny_model("qwen3_moe", seed), qrefit.Recipe()))
            # The last rank alone has the draft, as the last stage of a pipeline does.
            link.sync(weights | (draft(sent) if sent and rank == 3 else {}))
            assert live is None or drafts.differing(live, weights | draft(kept)) == []
        with pytest.raises(qrefit.QrefitError, match="all of the draft, or none"):
            link.sync(weights | {"mtp.fc.weight": draft(1)["mtp.fc.weight"]})


@pytest.mark.parametrize("options", [{}, {"delta": True}], ids=str)
def test_a_draft_comes_from_the_ranks_that_have_it(pool, options):
    pool.run(_with_drafts, options)
