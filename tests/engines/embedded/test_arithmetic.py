"""The engine against plain transformers, on weights and activations rounded by the formats' definitions."""

import re

import pytest
import torch
from transformers.integrations import moe

from qrefit import EmbeddedEngine, Recipe
from qrefit._formats import FORMATS, families
from tests.tiny_models import FAMILIES, tiny_model

IDS = torch.randint(3, 250, (2, 9), generator=torch.Generator().manual_seed(0))
FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_a", "in_proj_b"),
]


def rounded(weight, format, amax):
    return format.quantize(weight, format.rule(None), amax.float()).dequantize(weight.dtype)


@torch.no_grad()
def reference(family, recipe, monkeypatch, **overrides):
    model = tiny_model(family, **overrides)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    linear, routed = FORMATS.get(recipe.linear), FORMATS.get(recipe.moe)
    for name, module in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        if recipe.linear == "fp8" and leaf in ("in_proj_a", "in_proj_b"):
            continue  # They have fewer rows than a block.
        if linear and isinstance(module, torch.nn.Linear) and "proj" in leaf and "visual" not in name:
            mates = next((group for group in FUSED if leaf in group), [leaf])
            amax = max(state[f"{parent}.{mate}.weight"].abs().max() for mate in mates)
            module.weight.copy_(rounded(module.weight, linear, amax))
            if recipe.activations:
                module.register_forward_pre_hook(lambda _, args: linear.fake_quantize_input(args[0], 1.0))
        elif routed and leaf == "experts":
            for stack, pieces in ((module.gate_up_proj, 2), (module.down_proj, 1)):
                amax = stack.abs().amax(dim=(1, 2))
                stack.copy_(torch.cat([rounded(half, routed, amax) for half in stack.chunk(pieces, 1)], 1))
    if routed and recipe.activations:
        multiply = moe._grouped_linear
        monkeypatch.setattr(
            moe, "_grouped_linear", lambda x, *args, **kw: multiply(routed.fake_quantize_input(x, 1.0), *args, **kw)
        )
    return model


@torch.no_grad()
def logprobs(model, ids):
    return model(ids, use_cache=False).logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


CASES = [
    *((family, None) for family in FAMILIES),
    *((family, Recipe("nvfp4", "nvfp4")) for family in FAMILIES),
    *((family, Recipe("fp8", "mxfp4")) for family in FAMILIES),
    *(("qwen3_moe", Recipe(name, name, activations=on)) for name in families() for on in (False, True)),
    ("qwen3_moe", Recipe(None, "mxfp8")),
    ("qwen3_moe", Recipe("mxfp4", None)),
]


@pytest.mark.parametrize(("family", "recipe"), CASES, ids=lambda v: f"{v.linear}-{v.moe}" if type(v) is Recipe else v)
def test_logprobs_are_the_references_bit_for_bit(checkpoint, monkeypatch, family, recipe):
    actual = EmbeddedEngine(checkpoint(family), recipe, device="cpu").logprobs(IDS)
    assert torch.equal(actual, logprobs(tiny_model(family), IDS)) == (recipe is None)
    assert (actual.dtype, actual.shape) == (torch.float32, (2, 8))
    assert torch.equal(actual, logprobs(reference(family, recipe or Recipe(), monkeypatch), IDS))


@pytest.mark.parametrize("format", families())
def test_ragged_shards_biases_and_float16(checkpoint, monkeypatch, format):
    odd = {"hidden_size": 96, "head_dim": 40, "num_key_value_heads": 2, "moe_intermediate_size": 160}
    odd |= {"attention_bias": True, "dtype": "float16"}
    recipe = Recipe(format, format)
    actual = EmbeddedEngine(checkpoint("qwen3_moe", **odd), recipe, device="cpu").logprobs(IDS)
    assert torch.equal(actual, logprobs(reference("qwen3_moe", recipe, monkeypatch, **odd), IDS))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "deepseek_v3"])
def test_generation_is_the_references(checkpoint, monkeypatch, family):
    recipe = Recipe("mxfp8", "mxfp4")
    options = {"max_new_tokens": 5, "do_sample": False}
    actual = EmbeddedEngine(checkpoint(family), recipe, device="cpu").generate(IDS.tolist(), **options)
    assert torch.equal(actual, reference(family, recipe, monkeypatch).generate(IDS, **options))


def test_padding_and_a_trainers_autocast_change_nothing(checkpoint):
    engine = EmbeddedEngine(checkpoint("llama"), None, device="cpu")
    alone = engine.logprobs(IDS[:1, 3:])
    padded = engine.logprobs(IDS[:1], [[0] * 3 + [1] * 6])[:, 3:]
    torch.testing.assert_close(padded, alone, atol=0.03, rtol=0)
    assert (engine.logprobs(IDS[:1])[:, 3:] - alone).abs().max() > 0.1
    with torch.autocast("cpu", dtype=torch.float16):
        assert torch.equal(engine.logprobs(IDS[:1, 3:]), alone)


def test_quantized_layers_keep_only_packed_weights_in_a_layout_of_their_own(checkpoint):
    live = EmbeddedEngine(checkpoint("qwen3_moe"), Recipe("mxfp8", "nvfp4"), device="cpu").live_tensors()
    layer = {name: t for name, t in live.items() if name.startswith("model.layers.0.")}
    assert not [name for name, t in layer.items() if t.dtype == torch.bfloat16 and not re.search(r"norm|gate\.", name)]
    assert layer["model.layers.0.self_attn.packed_qkv_proj.weight"].shape == (1, 768, 256)
    experts = "model.layers.0.mlp.experts.packed_gate_up_proj"
    assert layer[f"{experts}.weight"].shape == (4, 512, 128)
    assert layer[f"{experts}.method.input_scale"].shape == ()

    # The layout that cuBLAS documents: tiles of 128 x 4 scales, with row r at (r % 32) * 16 + (r // 32) * 4.
    weight = tiny_model("qwen3_moe").model.layers[0].self_attn.o_proj.weight
    scale = FORMATS["mxfp8"].quantize(weight, "round_up").scale
    row, col = torch.meshgrid(torch.arange(256), torch.arange(8), indexing="ij")
    offset = (row // 128 * 2 + col // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + col % 4
    swizzled = layer["model.layers.0.self_attn.o_proj.packed.weight_scale"].view(torch.uint8).flatten()
    assert torch.equal(swizzled[offset], scale)


def test_a_batch_does_not_copy_the_head_for_each_sequence(checkpoint):
    engine = EmbeddedEngine(checkpoint("llama"), None, device="cpu")
    with torch.profiler.profile(record_shapes=True) as profile:
        engine.generate([[5, 9, 23]] * 4, max_new_tokens=1)
    head = list(engine._model.lm_head.weight.T.shape)
    operands = [shape for event in profile.events() if "mm" in event.name for shape in event.input_shapes]
    assert head in operands and [4, *head] not in operands
