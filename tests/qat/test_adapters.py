"""With LoRA it is the merged weight that is quantized."""

import shutil

import pytest
import torch
import torch.distributed as dist

import qrefit
from qrefit import EmbeddedEngine, QrefitError, Recipe
from qrefit._qat.adapters import merge
from tests.tiny_models import tiny_model
from tests.trainers import assert_same, gradients, logprobs, tokens

peft = pytest.importorskip("peft")


def adapted(model, **settings):
    torch.manual_seed(0)
    settings = {"target_modules": ["q_proj", "v_proj"], "r": 4, "lora_alpha": 6, "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("experts", [False, True])
def test_the_trainer_computes_what_the_engine_gets(folder_of, format, experts):
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if experts else None
    model, recipe = adapted(tiny_model("qwen3_moe"), target_parameters=stacks), Recipe(format, format)
    engine = EmbeddedEngine(folder_of("qwen3_moe"), recipe, device="cpu")
    qrefit.enable_qat(model, recipe)
    with model.disable_adapter():
        assert torch.equal(logprobs(model, tokens()), engine.logprobs(tokens()))
    found = gradients(model, tokens())
    assert len(found) == 8 + 8 * experts and all(gradient.any() for gradient in found.values())
    model.train().gradient_checkpointing_enable()
    assert_same(gradients(model, tokens()), found)
    with qrefit.connect(engine) as link:
        link.sync(model)
    assert torch.equal(logprobs(model, tokens()), engine.logprobs(tokens()))
    assert torch.equal(logprobs(model.merge_and_unload(), tokens()), engine.logprobs(tokens()))


def test_gradients_reach_the_factors_through_the_merged_weight():
    model = adapted(tiny_model("llama").float())
    qrefit.enable_qat(model, Recipe("mxfp4", activations=False))
    layer, x = model.base_model.model.model.layers[0].self_attn.q_proj, torch.randn(3, 256)
    layer(x).sum().backward()
    a, b, merged = layer.lora_A["default"].weight, layer.lora_B["default"].weight, x.sum(0).expand(256, -1)
    expected = (1.5 * b.T @ merged.bfloat16().float(), 1.5 * merged.bfloat16().float() @ a.T)
    torch.testing.assert_close((a.grad, b.grad), expected, atol=1e-2, rtol=1e-2)


def test_it_compiles_as_one_graph():
    torch._dynamo.reset()
    model = adapted(tiny_model("llama", num_hidden_layers=1), target_modules=["up_proj"])
    qrefit.enable_qat(model, Recipe("nvfp4"))
    expected = gradients(model, tokens())
    model.base_model.model.model.layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    assert_same(gradients(model, tokens()), expected)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_skips_no_rounding_of_the_merge(device):
    torch._dynamo.reset()
    model = adapted(tiny_model("llama", num_hidden_layers=1), target_modules=["up_proj"]).to(device, torch.bfloat16)
    qrefit.enable_qat(model, Recipe("nvfp4", activations=False))
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    identity = torch.eye(layer.in_features, dtype=torch.bfloat16, device=device)
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, fullgraph=True)(identity), layer(identity))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nor_of_an_adapter_that_is_narrower_than_its_stack(device):
    torch._dynamo.reset()
    model = adapted(tiny_model("qwen3_moe").float(), target_parameters=["mlp.experts.down_proj"]).to(device)
    layer = model.base_model.model.model.layers[0].mlp.experts
    layer.lora_A.bfloat16(), layer.lora_B.bfloat16()
    arguments = layer.get_param(), [(layer, "default")]
    with torch.no_grad():
        compiled = torch.compile(merge, fullgraph=True)(*arguments)
        layer.merge()
    assert torch.equal(compiled, layer.get_param())


@pytest.fixture(params=[("cpu", "gloo"), pytest.param(("cuda", "nccl"), marks=pytest.mark.gpu)], ids=str)
def mesh(request):
    device, backend = request.param
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh(device, (1,))
    dist.destroy_process_group()


def test_under_fsdp_with_checkpointing(folder_of, mesh):
    from torch.distributed.fsdp import fully_shard

    recipe, ids = Recipe("nvfp4", "nvfp4"), tokens().to(mesh.device_type)
    plain, model = (adapted(tiny_model("qwen3_moe")).to(ids.device).train() for _ in range(2))
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.gradient_checkpointing_enable()
    for each in (plain, model):
        qrefit.enable_qat(each, recipe)
    found = {name: gradient.full_tensor() for name, gradient in gradients(model, ids).items()}
    torch.testing.assert_close(found, gradients(plain, ids), rtol=0.02, atol=0.02)  # A GPU adds in no fixed order.
    engine = EmbeddedEngine(folder_of("qwen3_moe"), recipe, device=mesh.device_type)
    with qrefit.connect(engine) as link:
        link.sync(model)
    assert torch.equal(logprobs(model, ids), engine.logprobs(ids))


def test_an_adapter_that_comes_later_needs_another_call():
    model, expected = tiny_model("llama"), adapted(tiny_model("llama"))
    qrefit.enable_qat(model, Recipe("mxfp4"))
    model = adapted(model)
    with pytest.raises(QrefitError, match="Call enable_qat again"):
        logprobs(model, tokens())
    for each in (model, expected):
        qrefit.enable_qat(each, Recipe("mxfp4"))
    assert torch.equal(logprobs(model, tokens()), logprobs(expected, tokens()))
    qrefit.disable_qat(model)
    assert torch.equal(logprobs(model, tokens()), logprobs(adapted(tiny_model("llama")), tokens()))


def test_what_a_merged_weight_cannot_do_is_said():
    with pytest.raises(QrefitError, match="not plain LoRA"):
        qrefit.enable_qat(adapted(tiny_model("llama"), use_dora=True), Recipe("fp8"))
    with pytest.warns(UserWarning, match="lora_dropout has no effect"):
        qrefit.enable_qat(adapted(tiny_model("llama"), lora_dropout=0.1), Recipe("fp8"))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_an_adapter_that_is_not_merged_is_added_to_the_rounded_product(format):
    recipe, base = Recipe(format, activations=False), tiny_model("llama")
    model = adapted(tiny_model("llama"), target_modules=["o_proj"])
    qrefit.enable_qat(model, recipe, merge_lora=False)
    layer = model.base_model.model.model.layers[0].self_attn.o_proj
    weight = qrefit.fake_quantize(base.model.layers[0].self_attn.o_proj.weight, format)
    x = torch.randn(3, weight.shape[1]).bfloat16()
    added = layer.lora_B["default"](layer.lora_A["default"](x.float())) * 1.5
    assert torch.equal(layer(x), (x @ weight.T + added).bfloat16())
    assert all(gradient.any() for gradient in gradients(model, tokens()).values())
    unmerged = logprobs(model, tokens())
    qrefit.enable_qat(model, recipe)
    assert not torch.equal(logprobs(model, tokens()), unmerged)


def test_an_adapter_on_stacked_experts_cannot_stay_unmerged():
    model = adapted(tiny_model("qwen3_moe"), target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])
    with pytest.raises(QrefitError, match="always merges"):
        qrefit.enable_qat(model, Recipe(moe="mxfp4"), merge_lora=False)
