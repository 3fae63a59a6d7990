"""An engine's calibrated NVFP4 activation scales stay until a trainer has its own."""

import pytest
import torch

import qrefit
from qrefit import EmbeddedEngine, Recipe, SyncError
from tests.live import differing, live_bytes
from tests.tiny_models import tiny_model
from tests.trainers import engine_scales, tokens

RECIPE = Recipe("nvfp4", "nvfp4")
MODES = {"plain": {}, "staged": {"staged": True}, "delta": {"delta": True}}


def calibrated(seed):
    model = tiny_model("qwen3_moe", seed)
    qrefit.calibrate(model, RECIPE, [tokens(seed)])
    return model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("calibrated"), calibrated(0)
    for dialect in ("compressed-tensors", "modelopt"):
        qrefit.save(model, RECIPE, root / dialect, dialect=dialect)
    model.save_pretrained(root / "bf16")
    tiny_model("qwen3_moe", 0).save_pretrained(root / "uncalibrated")
    return root


@pytest.mark.parametrize(
    ("mode", "source"), [("plain", "compressed-tensors"), ("staged", "modelopt"), ("delta", "bf16")]
)
def test_each_engine_keeps_its_scales_until_a_trainer_has_some(folders, mode, source):
    engines = [EmbeddedEngine(folders / name, RECIPE, device="cpu") for name in (source, "uncalibrated")]
    start, same = [live_bytes(engine) for engine in engines], tiny_model("qwen3_moe", 0)
    assert max(engine_scales(engines[0]).values()) < 1
    with qrefit.connect(engines, **MODES[mode]) as link:
        assert link.verify(same) == []
        link.sync(tiny_model("qwen3_moe", 1))
        link.sync(same)
        assert [differing(live_bytes(engine), old) for engine, old in zip(engines, start, strict=True)] == [[], []]
        link.sync(calibrated(2))
    own = engine_scales(engines[1])
    assert engine_scales(engines[0]) == own and max(own.values()) < 1

    restarted = tiny_model("qwen3_moe", 3)
    qrefit.enable_qat(restarted, RECIPE)
    with qrefit.connect(engines[0], **MODES[mode]) as link:
        with pytest.warns(UserWarning, match="rounds with 1.0, while the engine keeps its own"):
            link.sync(restarted)
        assert link.verify(restarted) == []
    assert engine_scales(engines[0]) == own


def test_scales_outlast_a_verification_a_failed_sync_and_sleep(folders):
    engine = EmbeddedEngine(folders / "modelopt", RECIPE, device="cpu")
    start, other = live_bytes(engine), calibrated(2)

    def wipe():
        for tensor in engine.live_tensors().values():
            tensor.detach().reshape(-1).view(torch.uint8).zero_()

    with qrefit.connect(engine, bucket_bytes=1 << 16) as link:
        assert any("input_scale" in name for name in link.verify(other))
        other.model.layers[1].self_attn.v_proj.weight.data[0, 0] = float("nan")
        with pytest.raises(SyncError, match="NaN"):
            link.sync(other)
    engine._qrefit.coordinator.sleep(wipe, wipes=True)
    engine._qrefit.coordinator.wake()
    with qrefit.connect(engine) as link:
        link.sync(tiny_model("qwen3_moe", 0))
    assert differing(live_bytes(engine), start) == []
