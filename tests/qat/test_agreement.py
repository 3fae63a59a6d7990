"""The trainer computes what the engine computes, to the bit."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import qrefit
from qrefit import EmbeddedEngine, Recipe
from tests.tiny_models import FAMILIES, tiny_model
from tests.trainers import logprobs, tokens

FORMATS = ("fp8", "mxfp8", "mxfp4", "nvfp4", "int4")


def assert_agrees(model, folder, recipe, device="cpu"):
    ids = tokens().to(device)
    plain = logprobs(model, ids)
    qrefit.enable_qat(model, recipe)
    logprobs(model, ids)
    engine = EmbeddedEngine(folder, recipe, device=device)
    with qrefit.connect(engine) as link:
        link.sync(model)
        assert link.verify(model) == []
    assert torch.equal(logprobs(model, ids), engine.logprobs(ids))
    assert not torch.equal(plain, engine.logprobs(ids))


@pytest.mark.parametrize("activations", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(folder_of, format, activations):
    assert_agrees(tiny_model("qwen3_moe", 1), folder_of("qwen3_moe"), Recipe(format, format, activations=activations))


def test_float_scales_change_the_activations_and_no_weight(folder_of):
    model, recipe = tiny_model("qwen3_moe", 1), Recipe("mxfp8", "mxfp8", activations=" Float_Scales")
    assert_agrees(model, folder_of("qwen3_moe"), recipe)
    engine = EmbeddedEngine(folder_of("qwen3_moe"), Recipe("mxfp8", "mxfp8"), device="cpu")
    with qrefit.connect(engine, recipe) as link, pytest.warns(UserWarning, match="Use activations=True"):
        link.sync(model)
    assert not torch.equal(logprobs(model, tokens()), engine.logprobs(tokens()))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(folder_of, family):
    moe = None if family in ("llama", "qwen3") else "nvfp4"
    assert_agrees(tiny_model(family, 1), folder_of(family), Recipe("nvfp4", moe))


@pytest.mark.parametrize(
    "recipe", [Recipe("fp8", "mxfp4", ["model.layers.0.self_attn"], scale_rule="round_up"), Recipe(None, "nvfp4")]
)
def test_mixed_recipes(folder_of, recipe):
    assert_agrees(tiny_model("qwen3_moe", 1), folder_of("qwen3_moe"), recipe)


def test_fp8_blocks_start_anew_at_the_up_projection(tmp_path):
    model = tiny_model("qwen3_moe", moe_intermediate_size=192)
    model.save_pretrained(tmp_path)
    qrefit.enable_qat(model, Recipe(moe="fp8"))
    engine = EmbeddedEngine(tmp_path, Recipe(moe="fp8"), device="cpu")
    assert torch.equal(logprobs(model, tokens()), engine.logprobs(tokens()))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_on_a_gpu(folder_of, format):
    assert_agrees(tiny_model("qwen3_moe", 1).cuda(), folder_of("qwen3_moe"), Recipe(format, format), "cuda")


class Products(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            self.operands.append(args[:2])
        return function(*args, **(kwargs or {}))


def test_each_kind_of_layer_rounds_its_input_as_the_recipe_says():
    model, x = tiny_model("qwen3_moe"), torch.randn(4, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    layer = model.model.layers[0]

    def computed(activations):
        qrefit.enable_qat(model, Recipe("fp8", "fp8", scale_rule="round_up", activations=activations))
        with Products() as products:
            layer.self_attn.o_proj(x)
        return products.operands[0][0], layer.mlp(x[None])

    def rounded(scale_of):
        groups = x.float().view(4, 2, 128)
        scale = scale_of(groups.abs().amax(-1, keepdim=True) / 448)
        return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).view_as(x).bfloat16()

    (powers, experts), (alone, unrounded) = computed(True), computed(False)
    floats, mixed = computed({"linear": "float_scales", "moe": False})
    assert torch.equal(powers, rounded(lambda scale: scale.log2().ceil().exp2())) and torch.equal(alone, x)
    assert (floats - rounded(lambda scale: scale)).norm() < (floats - powers).norm() / 5  # Ties may fall either way.
    assert torch.equal(mixed, unrounded) and not torch.equal(mixed, experts)


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_float32_masters_are_rounded_to_the_engines_dtype_first(folder_of, format, autocast):
    model, recipe = tiny_model("llama").float(), Recipe(format)
    for weight in model.parameters():
        weight.data *= 1 + torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)) / 16
    engine = EmbeddedEngine(folder_of("llama"), recipe, device="cpu")
    qrefit.enable_qat(model, recipe)
    with qrefit.connect(engine) as link:
        link.sync(model)
    for name in ("self_attn.k_proj", "mlp.up_proj", "mlp.down_proj"):
        ours, theirs = (each.model.layers[0].get_submodule(name) for each in (model, engine._model))
        x = torch.randn(4, 256)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast), Products() as products:
            y = ours(x)
        assert torch.equal(products.operands[0][1].float(), theirs.weight.float())
        assert not autocast or torch.equal(y, theirs(x.bfloat16()))
        y.sum().backward()
        assert ours.weight.grad.dtype == torch.float32
