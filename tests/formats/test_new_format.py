"""A format is one file and one row. This file defines one, and everything that is no engine's affair then works."""

import pytest
import torch

import qrefit
from qrefit._formats import FORMATS, Format, QuantizedTensor
from qrefit._formats.elements import Element
from qrefit._formats.format import Scheme, block_amax, from_blocks, per_block, to_blocks
from qrefit.engines.sglang import launch_args
from tests.live import differing, live_bytes
from tests.tiny_models import tiny_model
from tests.trainers import logprobs, tokens

pytestmark = pytest.mark.filterwarnings("ignore:qrefit has no kernels for int8")


class GroupedInt8(Format):
    def quantize(self, weight, rule, amax=None):
        blocks = to_blocks(weight, self.block)
        scale = (block_amax(blocks) / 127).clamp(min=2.0**-100)
        data = self.element.encode(from_blocks(blocks / per_block(scale), weight.shape))
        return QuantizedTensor(self.name, data, scale)

    def dequantize(self, quantized):
        return from_blocks(to_blocks(quantized.data, self.block) * per_block(quantized.scale), quantized.data.shape)

    def fake_quantize_input(self, x, input_scale=None, rule=None):
        return x


INT8 = GroupedInt8(
    "int8",
    Element(torch.int8, 1, 7, 6, 127.0, lambda values: values.round().clamp(-127, 127).char(), torch.Tensor.float),
    block=(1, 64),
    scale_dtype=torch.float32,
    rules=("amax",),
    scheme=Scheme(
        "int-quantized", "weight", {"type": "int", "num_bits": 8, "strategy": "group", "group_size": 64}, None
    ),
)


@pytest.fixture(autouse=True)
def row(monkeypatch):
    monkeypatch.setitem(FORMATS, INT8.name, INT8)


def test_a_format_without_kernels_takes_its_definition_and_says_so(monkeypatch):
    monkeypatch.setitem(FORMATS, "unseen", GroupedInt8("unseen", INT8.element, (1, 32), torch.float32, ("amax",)))
    weight = torch.arange(-63.5, 64, 0.5)[:-31].reshape(7, 32).repeat(1, 2) / 64
    with pytest.warns(UserWarning, match="no kernels for unseen") as caught:
        quantized, rounded = qrefit.quantize(weight, "unseen"), qrefit.fake_quantize(weight, "unseen")
    assert len(caught) == 1
    assert quantized.data.dtype == torch.int8 and quantized.data.abs().amax(1).tolist() == [127] * 7
    assert torch.equal(rounded, quantized.dequantize()) and (rounded - weight).abs().max() < 1 / 254


def test_sync_qat_check_and_export_need_nothing_more(tmp_path):
    recipe, model = qrefit.Recipe("mxfp8", "int8"), tiny_model("qwen3_moe", 1)
    tiny_model("qwen3_moe", 0).save_pretrained(tmp_path / "start")
    engine = qrefit.EmbeddedEngine(tmp_path / "start", recipe, device="cpu")
    with qrefit.connect(engine, delta=True) as link:
        qrefit.enable_qat(model, link.recipe)
        link.sync(model)
        assert link.verify(model) == []
        link.check(model)
    assert torch.equal(engine.logprobs(tokens()), logprobs(model, tokens()))
    qrefit.save(model, recipe, tmp_path / "saved")
    assert (
        differing(live_bytes(qrefit.EmbeddedEngine(tmp_path / "saved", recipe, device="cpu")), live_bytes(engine)) == []
    )


def test_an_engine_without_a_kernel_for_it_refuses_it_by_name(tmp_path):
    tiny_model("qwen3_moe").config.save_pretrained(tmp_path)
    with pytest.raises(qrefit.RecipeError, match="cannot express int8"):
        launch_args(tmp_path, qrefit.Recipe(moe="int8"), capability=(9, 0))
