"""Families whose tensors are laid out otherwise than most. `tests.families` has the steps, and runs them on all."""

import itertools
import re

import pytest
import torch
import transformers

import qrefit
from qrefit import Recipe
from qrefit._manifest import Manifest
from qrefit._sharded.shards import _of_piece
from qrefit._weights import Checkpoint
from qrefit.engines.sglang import launch_args
from tests import families
from tests.live import differing, live_bytes
from tests.trainers import gradients, logprobs, tokens

TRANSPOSED = ("gpt_oss", "llama4_text", "aria_text")
RESTACKED = ("step3p7", "inkling2_text")
REARRANGED = ("kimi_k25", "kimi_linear", "minimax_m3_vl", "sarvam_moe")


@pytest.mark.parametrize("kind", [*TRANSPOSED, *RESTACKED, *REARRANGED, "jetmoe", "unlimited_ocr"])
def test_plan_qat_sync_and_export(kind):
    assert families.outcome(kind) == ("passed", "")


def test_dbrx_has_dense_layers_to_quantize_and_experts_that_no_engine_does(tmp_path):
    model = families.reloaded("dbrx", tmp_path)
    quantized = {
        entry.name.split(".")[-2] for entry in Manifest.resolve(model, Recipe("mxfp8")).entries if entry.format
    }
    assert quantized == {"Wqkv", "out_proj"}
    with pytest.raises(qrefit.RecipeError, match="stacked in a layout that qrefit cannot split"):
        Manifest.resolve(model, families.RECIPE)
    families.exercise(model, tmp_path, Recipe("mxfp8"))


@pytest.mark.parametrize("kind", RESTACKED)
def test_a_checkpoint_s_own_stacks_give_each_expert_as_transformers_loads_it(kind, tmp_path):
    model, recipe = families.reloaded(kind, tmp_path), Recipe(moe="mxfp8")
    exported, experts = dict(qrefit.export(tmp_path / "1", recipe)), model.get_decoder().layers[3].mlp.experts
    for leaf, weight in zip(
        ("gate", "up", "down"), (*experts.gate_up_proj[2].chunk(2), experts.down_proj[2]), strict=True
    ):
        [found] = [
            each for name, each in exported.items() if re.search(rf"layers\.3\..*\.2\.{leaf}_proj\.weight$", name)
        ]
        assert torch.equal(found.float(), qrefit.quantize(weight, "mxfp8").data.float())
    with pytest.warns(UserWarning, match="one by one"):
        qrefit.save(model, recipe, tmp_path / "saved")
    with pytest.raises(qrefit.RecipeError, match="only in stacks"):
        launch_args(tmp_path / "1", recipe, capability=(9, 0), version="1.0.1")


@pytest.mark.parametrize("leaf", ["gate", "down"])
def test_a_layer_s_own_stacks_are_split_together_or_not_at_all(leaf):
    with pytest.raises(qrefit.RecipeError, match="cannot split"):
        Manifest.resolve(families.build("step3p7", 0), Recipe(moe="mxfp8", ignore=[rf"re:.*moe\.{leaf}_proj"]))


def test_interleaved_stacks_may_be_cut_anywhere(tmp_path):
    families.reloaded("inkling2_text", tmp_path)
    manifest, name = Manifest.resolve(tmp_path / "1", families.RECIPE), "model.llm.layers.1.mlp.experts.w13_weight"
    stack = Checkpoint(tmp_path / "1")[name]
    for piece, (top, bottom) in itertools.product(manifest.sources[name].pieces, [(0, 192), (0, 1), (1, 2), (5, 50)]):
        box, found = _of_piece(piece, ((0, 4), (top, bottom), (0, 128)), stack[:, top:bottom])
        assert torch.equal(found, piece.cut(stack)[:, slice(*box[1])])
        assert found.shape[1] == len(set(piece.rows) & set(range(top, bottom)))


def test_a_tensor_that_is_stored_outside_its_block_is_rolled_back_with_the_rest(tmp_path, monkeypatch):
    model = families.reloaded("inkling2_text", tmp_path)
    engine = qrefit.EmbeddedEngine(tmp_path / "0", families.RECIPE, device="cpu")
    before = live_bytes(engine)
    monkeypatch.setattr(engine._receiver, "vote", lambda **_: 1 / 0)
    with qrefit.connect(engine) as link, pytest.raises(qrefit.SyncError, match="still serves"):
        link.sync(model)
    assert not differing(live_bytes(engine), before)


@pytest.mark.parametrize("kind", ["gpt_oss", "minimax_m3_vl", "sarvam_moe"])
def test_with_global_scales(kind, tmp_path):
    families.exercise(families.reloaded(kind, tmp_path), tmp_path, Recipe("nvfp4", "nvfp4", activations=False))


@pytest.mark.parametrize("kind", TRANSPOSED)
def test_qat_rounds_a_transposed_stack_along_its_inputs(kind):
    model, rounded = (families.build(kind, 0) for _ in range(2))
    for name, parameter in rounded.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parameter.data.copy_(qrefit.fake_quantize(parameter.data.mT.contiguous(), "int4").mT)
    assert not torch.equal(logprobs(model, tokens()), logprobs(rounded, tokens()))
    qrefit.enable_qat(model, Recipe(moe="int4"))
    torch.testing.assert_close(logprobs(model, tokens()), logprobs(rounded, tokens()), atol=0.02, rtol=0)
    torch.testing.assert_close(gradients(model, tokens()), gradients(rounded, tokens()), atol=0.1, rtol=0.05)


def test_rearranged_tensors_may_come_as_a_stream_but_not_in_part(tmp_path):
    model = families.reloaded("kimi_k25", tmp_path)
    engine, cold = (qrefit.EmbeddedEngine(tmp_path / each, families.RECIPE, device="cpu") for each in "01")

    def reusing_memory():
        for name, tensor in model.state_dict().items():
            yield name, (borrowed := tensor.clone())
            borrowed.zero_()

    with qrefit.connect(engine) as link:
        link.sync(reusing_memory())
        with pytest.raises(qrefit.QrefitError, match=r"attn\.k_proj\.\w+ is missing"):
            link.sync({name: each for name, each in model.state_dict().items() if ".attn.k_proj" not in name})
    assert not differing(live_bytes(engine), live_bytes(cold))
    ours, theirs = engine._model.model.vision_tower.layers[0].attn, model.model.vision_tower.layers[0].attn
    assert torch.equal(ours.k_proj.weight, theirs.k_proj.weight)


def test_transformers_reads_gpt_oss_in_its_own_spelling(tmp_path, monkeypatch):
    monkeypatch.setattr("qrefit._export.tensors.BUCKET_BYTES", 20_000)  # So that a stack comes in several runs.
    model, recipe = families.build("gpt_oss", 0), Recipe(moe="mxfp4")
    qrefit.save(model, recipe, tmp_path)
    widening = transformers.Mxfp4Config(dequantize=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=widening).state_dict()
    for name, tensor in model.state_dict().items():
        is_stack = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        assert torch.equal(loaded[name], qrefit.fake_quantize(tensor.mT, "mxfp4").mT if is_stack else tensor), name
    engine = qrefit.EmbeddedEngine(tmp_path, recipe, device="cpu")
    with qrefit.connect(engine) as link:
        assert link.verify(model) == []
