"""However the weights are spread over four ranks, an engine ends with the bytes of a cold load."""

import warnings
from collections.abc import Iterator
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import qrefit
from qrefit._transport.giver import Giver
from qrefit._transport.lending import Borrower
from tests import families
from tests.http_engine import serving
from tests.live import differing, live_bytes
from tests.sharded import trainers
from tests.sharded.trainers import LAYOUTS, connect, differences
from tests.tiny_models import tiny_model

FORMATS = ("fp8", "mxfp8", "mxfp4", "nvfp4", "int4")
RECIPE = qrefit.Recipe("fp8", "nvfp4")


def _refit(rank, layout):
    """The ranks take turns to have the engine of a format."""
    recipes = [qrefit.Recipe(format, format) for format in FORMATS]
    engines, weights = {recipe: trainers.reused_engine(recipe) for recipe in recipes[rank::4]}, None
    for recipe, engine in engines.items():
        assert differences(engine, recipe, 1) and any(name.endswith("scale") for name in engine.live_tensors())
    for recipe in recipes:
        weights = LAYOUTS[layout](1) if weights is None or isinstance(weights, Iterator) else weights
        with connect(engines.get(recipe)) as link:
            assert link.recipe == recipe
            link.sync(weights)
    return [name for recipe, engine in engines.items() for name in differences(engine, recipe, 1)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sync_equals_a_cold_load_in_every_format(pool, layout):
    assert pool.run(_refit, layout) == [[]] * 4


def _over(rank, transport, options):
    """The engine is a server, as far as the ranks can tell."""
    engine = trainers.reused_engine(RECIPE) if rank == 1 else None
    with serving(engine) as server, connect(engine and server.url, transport=transport, **options) as link:
        whole = link.sync(LAYOUTS["rows and columns"](0))
        report = link.sync(LAYOUTS["rows and columns"](1))
        assert engine is None or differences(engine, RECIPE, 1) == []
        again = link.sync(LAYOUTS["rows and columns"](1))
    assert whole.bytes_by_rank == (whole.bytes_sent,) and (again.bytes_sent < 20_000) == ("delta" in options)
    return report.lanes


@pytest.mark.parametrize("options", [{"bucket_bytes": 30_000}, {"delta": True}])
@pytest.mark.parametrize(("transport", "lane"), [("auto", "shm"), ("bytes",) * 2, ("broadcast", "gloo"), ("nixl",) * 2])
def test_every_rank_sends_its_own_tiles_on_every_transport(pool, transport, lane, options):
    assert pool.run(_over, transport, options) == [({lane: (0, 1, 2, 3)},)] * 4


def _named(rank, far):
    """The rank that is `far` has no Unix socket, as if it were on another host."""
    engine = trainers.reused_engine(RECIPE) if rank == 1 else None
    with (
        mock.patch.object(Giver, "listen_near", (lambda self: None) if rank == far else Giver.listen_near),
        serving(engine) as server,
        connect(engine and server.url, transport="shm") as link,
    ):
        try:
            return link.sync(LAYOUTS["fsdp"](1)).lanes
        except qrefit.SyncError as error:
            return str(error)


def test_a_transport_within_a_host_binds_only_the_rank_that_has_the_engine(pool):
    assert pool.run(_named, 3) == [({"shm": (0, 1, 2), "nixl": (3,)},)] * 4
    assert all("The transport shm does not reach" in text for text in pool.run(_named, 1))


def _warnings_as_errors(rank):
    engine = trainers.reused_engine(RECIPE) if rank == 1 else None
    with (
        mock.patch.object(Borrower, "place", side_effect=OSError("no mapping")),
        serving(engine) as server,
        connect(engine and server.url) as link,
        warnings.catch_warnings(),
        pytest.raises(qrefit.SyncError, match=r"On rank 1.*no mapping.*slower way"),
    ):
        warnings.filterwarnings("error", "The transport")
        link.sync(LAYOUTS["fsdp"](1))


def test_a_warning_that_is_an_error_reaches_all_ranks(pool):
    pool.run(_warnings_as_errors)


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


def _refit_family(rank, kind, folder, dim, frozen):
    recipe = qrefit.Recipe("fp8", "nvfp4", frozen=frozen)
    mesh, model = init_device_mesh("cpu", (4,)), families.build(kind, 1)
    weights = {
        name: distribute_tensor(each, mesh, [Shard(min(dim, each.ndim - 1))], src_data_rank=None)
        for name, each in model.state_dict().items()
    }
    engine = None if rank else qrefit.EmbeddedEngine(folder, recipe, device="cpu")
    try:
        with connect(engine) as link:
            link.sync(weights)
    except qrefit.QrefitError as error:
        return str(error)
    if engine is None:
        return []
    with qrefit.connect(engine) as link:
        return list(link.verify(model))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_transposed_stacks_may_be_cut_anywhere(pool, tmp_path, kind, dim):
    families.build(kind, 0).save_pretrained(tmp_path)
    assert pool.run(_refit_family, kind, tmp_path, dim, []) == [[]] * 4


def test_rearranged_tensors_must_be_frozen(pool, tmp_path):
    families.build("kimi_k25", 0).save_pretrained(tmp_path)
    assert all("transformers rearranges" in each for each in pool.run(_refit_family, "kimi_k25", tmp_path, 0, []))
    assert pool.run(_refit_family, "kimi_k25", tmp_path, 0, ["vision_tower"]) == [[]] * 4
