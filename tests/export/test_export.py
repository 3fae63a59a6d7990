import random

import pytest
import torch
from safetensors.torch import load_file

import qrefit
from qrefit import QrefitError, Recipe, RecipeError
from qrefit._export import stream
from tests.tiny_models import FAMILIES, tiny_model

Q = "model.layers.0.self_attn.q_proj.weight"
STACK = "model.layers.0.mlp.experts.gate_up_proj"


def as_bytes(pairs):
    pairs = list(pairs)  # Every tensor must outlive the generator.
    assert len(dict(pairs)) == len(pairs)
    # Only a configuration tells that transformers keeps DeepSeek's router in float32, and only in later releases.
    pairs = [(name, t.bfloat16() if name.endswith("mlp.gate.weight") else t) for name, t in pairs]
    return {name: (t.dtype, t.shape, t.view(-1).view(torch.uint8).numpy().tobytes()) for name, t in pairs}


def borrowed(tensors, seed=0):
    """In a random order, and spoilt as soon as the next is asked for."""
    for name in random.Random(seed).sample(sorted(tensors), len(tensors)):
        tensor = tensors[name].clone()
        yield name, tensor
        tensor.fill_(torch.nan)


@pytest.mark.filterwarnings("ignore:The weights do not come layer by layer")
@pytest.mark.parametrize("recipe", [Recipe("nvfp4", "nvfp4"), Recipe("fp8", "mxfp4", ["layers.0"])], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_of_the_weights_gives_the_same_bytes(family, recipe, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    expected = as_bytes(qrefit.export(model, recipe))
    assert as_bytes(qrefit.export(tmp_path, recipe)) == expected
    assert as_bytes(qrefit.export(borrowed(stored), recipe)) == expected
    assert as_bytes(qrefit.export(borrowed(model.state_dict()), recipe, config=model.config)) == expected


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe"])
def test_stacked_float32_masters_give_the_bytes_of_bf16(family, monkeypatch):
    monkeypatch.setattr(stream, "_SLICE_BYTES", 3 * 512 * 256 * 4)
    model, recipe = tiny_model(family), Recipe("mxfp8", "nvfp4")
    expected = as_bytes(qrefit.export(model, recipe))
    kept = ("e_score_correction_bias", "A_log", "mlp.gate.weight")
    masters = {name: t.float() * (1 if name.endswith(kept) else 1.001) for name, t in model.state_dict().items()}
    assert as_bytes(qrefit.export(borrowed(masters), recipe)) == expected
    assert as_bytes(qrefit.export(masters, recipe, config=model.config)) == expected


def test_values_are_those_of_quantize_and_fused_matrices_share_a_global_scale():
    model = tiny_model("qwen3_moe")
    state, tensors = model.state_dict(), dict(qrefit.export(model, Recipe("nvfp4", "nvfp4"), dialect="modelopt"))
    attention = [f"model.layers.0.self_attn.{leaf}_proj" for leaf in "qkv"]
    for names, fused in [
        (attention, torch.cat([state[f"{name}.weight"] for name in attention])),
        ([f"model.layers.0.mlp.experts.2.{leaf}_proj" for leaf in ("gate", "up")], state[STACK][2]),
    ]:
        expected = qrefit.quantize(fused, "nvfp4")
        assert torch.equal(torch.cat([tensors[f"{name}.weight"] for name in names]), expected.data)
        assert all(torch.equal(tensors[f"{name}.weight_scale_2"], expected.global_scale) for name in names)


@pytest.mark.parametrize(("with_config", "unread"), [(False, Q), (True, Q.replace("0", "1"))])
def test_export_is_lazy(with_config, unread, monkeypatch):
    monkeypatch.setattr("qrefit._export.tensors.BUCKET_BYTES", 1 << 18)
    model = tiny_model("llama")
    source = iter(model.state_dict().items())
    pairs = qrefit.export(source, Recipe("fp8"), config=model.config if with_config else None)
    assert next(pairs)[0] == "model.embed_tokens.weight"
    assert unread in dict(source)


@pytest.mark.parametrize("form", [dict, list, iter])
@pytest.mark.parametrize("with_config", [False, True])
def test_a_draft_head_passes_through(form, with_config):
    model, draft = tiny_model("llama"), torch.randn(128, 128).bfloat16()
    weights = form([("mtp.layers.0.mlp.up_proj.weight", draft), *model.state_dict().items()])
    tensors = dict(qrefit.export(weights, Recipe("fp8"), config=model.config if with_config else None))
    assert torch.equal(tensors["mtp.layers.0.mlp.up_proj.weight"], draft)


def test_a_group_that_never_completes_still_comes_out():
    weight = torch.randn(16, 32).bfloat16()
    tensors = dict(qrefit.export([(f"module.{Q}", weight)], Recipe("nvfp4")))
    assert torch.equal(tensors[Q + "_packed"], qrefit.quantize(weight, "nvfp4").data)


def test_a_stream_leaves_all_projections_of_misfit_experts_alone():
    weights = [(STACK, torch.ones(2, 96, 64)), (STACK.replace("gate_up", "down"), torch.ones(2, 64, 48))]
    assert [tensor.dtype for _, tensor in qrefit.export(weights, Recipe(moe="mxfp4"))] == [torch.bfloat16] * 6


def spoilt(shape, value):
    tensor = torch.ones(shape)
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([(STACK, spoilt((3, 64, 32), torch.nan))], r"experts\.2\.up_proj\.weight holds NaN"),
        ([(Q, torch.ones(4, 32)), (Q.replace("q_", "k_"), spoilt((4, 32), torch.inf))], r"k_proj\.weight holds NaN"),
        ([("model.norm.weight", spoilt(4, -torch.inf))], r"model\.norm\.weight holds NaN or infinity"),
        ([(Q, torch.ones(4, 32))] * 2, "comes twice"),
        ([(Q, torch.ones(4, 32).to(torch.float8_e4m3fn))], "already quantized"),
        ([(STACK, torch.ones(2, 64, 64)), (STACK.replace("gate_up", "down"), torch.ones(2, 32, 64))], "not stacked as"),
    ],
)
def test_faults_in_a_stream_are_named(weights, message, format):
    with pytest.raises(QrefitError, match=message):
        list(qrefit.export(weights, Recipe(format, format)))


def test_a_stream_notices_a_split_group():
    with pytest.raises(RecipeError, match="engines fuse them"):
        list(qrefit.export(tiny_model("llama").state_dict(), Recipe("fp8", ignore=["v_proj"])))


def test_a_format_that_the_dialect_lacks_is_refused_at_the_call():
    with pytest.raises(RecipeError, match="cannot express mxfp4"):
        qrefit.export([], Recipe(moe="mxfp4"), dialect="native")
