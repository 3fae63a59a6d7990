"""What a sharded sync makes of weights that lack activation scales or plain storage."""

import pytest

import qrefit
from tests.sharded import trainers
from tests.trainers import engine_scales, tokens

NVFP4 = qrefit.Recipe("nvfp4", "nvfp4")
FP8 = qrefit.Recipe("fp8", "mxfp4")


def _without_scales(rank):
    engine = trainers.engine(NVFP4) if rank == 0 else None
    if engine is not None:
        calibrated = trainers.model(0)
        qrefit.calibrate(calibrated, NVFP4, [tokens()])
        with qrefit.connect(engine) as link:
            link.sync(calibrated)
        before = engine_scales(engine)
    with trainers.connect(engine) as link:
        link.sync(trainers.fsdp_state(1))
        assert link.verify(trainers.fsdp_state(1)) == []
    if engine is not None:
        assert engine_scales(engine) == before and max(before.values()) < 1


def test_an_engine_keeps_its_activation_scales_when_no_rank_has_any(pool):
    pool.run(_without_scales)


def _float8(rank):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, engine = trainers.model(1), trainers.reused_engine(FP8) if rank == 0 else None
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    trainers.fsdp(convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: "attn" in name))
    with trainers.connect(engine) as link:
        link.sync(model)
        if rank == 2:
            model.model.norm.weight.to_local().untyped_storage().resize_(8)
        with pytest.raises(qrefit.SyncError, match=r"model\.norm\.weight has no memory"):
            link.sync(model)
    assert engine is None or trainers.differences(engine, FP8, 1) == []


def test_shards_in_torchao_s_wrapper_arrive_and_a_shrunken_one_is_named(pool):
    pytest.importorskip("torchao")
    pool.run(_float8)
