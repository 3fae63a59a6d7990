"""Gradients, memory, checkpointing and compilation."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

import qrefit
from qrefit import QrefitError, Recipe, _kernels
from qrefit._formats import FORMATS
from tests.tiny_models import tiny_model
from tests.trainers import assert_same, gradients, logprobs, tokens

NVFP4 = Recipe("nvfp4", "nvfp4")
STATE = "_qrefit_input_scales"


def trainer(recipe=NVFP4, family="qwen3_moe", experts=None, **overrides):
    model = tiny_model(family, num_hidden_layers=1, **overrides).train()
    if experts:
        model.set_experts_implementation(experts)
    qrefit.enable_qat(model, recipe)
    return model


@pytest.fixture
def made(monkeypatch):
    """A weak reference to the storage of each rounded weight."""
    storages, original = [], _kernels.fake_quantize

    def recorded(*arguments):
        weight = original(*arguments)
        storages.append(weakref.ref(weight.untyped_storage()))
        return weight

    monkeypatch.setattr(_kernels, "fake_quantize", recorded)
    return storages


@pytest.fixture(params=["eager", "grouped_mm", "batched_mm"])
def experts(request, family):
    """An experts implementation in which this version of transformers can train the family, without QAT."""
    model = tiny_model(family, num_hidden_layers=1)
    try:
        model.set_experts_implementation(request.param)
        gradients(model, tokens(length=2))
    except (RuntimeError, ValueError) as error:
        pytest.skip(str(error)[:100])
    return request.param


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_gradients_are_those_of_a_model_that_holds_the_rounded_weights(family, experts):
    plain = tiny_model(family, num_hidden_layers=1)
    plain.set_experts_implementation(experts)
    for name, weight in plain.named_parameters():
        if weight.ndim == 3 or name.endswith("_proj.weight"):
            weight.data = FORMATS["mxfp4"].quantize(weight.data, "even").dequantize(weight.dtype)
    model = trainer(Recipe("mxfp4", "mxfp4", activations=False), family, experts)
    assert_same(gradients(model, tokens()), gradients(plain, tokens()))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_both_inputs_of_an_expert_are_rounded(family, experts):
    # With every token sent to the only expert, the block is two products.
    count = "num_experts" if family == "qwen3_moe" else "num_local_experts"
    model = trainer(Recipe(moe="nvfp4"), family, experts, **{count: 1}, num_experts_per_tok=1)
    layer = model.model.layers[0]
    block = layer.mlp if family == "qwen3_moe" else layer.block_sparse_moe
    up, down = (weight for weight in block.parameters() if weight.ndim == 3)
    x = torch.randn(1, 8, 256, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()

    def through(x, weight):
        format = FORMATS["nvfp4"]
        rounded = format.quantize(weight.detach(), "amax").dequantize(weight.dtype) + (weight - weight.detach())
        return F.linear(format.fake_quantize_input(x.detach(), 1.0) + (x - x.detach()), rounded[0])

    gate, value = through(x, up).chunk(2, dim=-1)
    expected, found = through(F.silu(gate) * value, down), block(x)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0.01)
    ours, theirs = (torch.autograd.grad(y.sum(), (x, up, down)) for y in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0.05)


def test_an_experts_implementation_that_hides_its_steps_is_refused():
    model = trainer()
    model.config._experts_implementation_internal = "sonicmoe"
    with pytest.raises(QrefitError, match=r"sonicmoe.*grouped_mm"):
        model(tokens())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_no_rounded_weight_outlives_its_layer(made, experts, autocast):
    model = trainer(experts=experts).to(torch.float32 if autocast else torch.bfloat16)
    gc.disable()
    try:
        with torch.autocast("cpu", enabled=autocast):
            loss = logprobs(model, tokens()).sum()
        for passes in (1, 2, 3):
            assert [storage() for storage in made] == [None] * 6 * passes
            loss.backward(retain_graph=True)
    finally:
        gc.enable()


def test_fused_matrices_share_work_only_for_the_same_input():
    model, fresh = trainer(family="llama"), trainer(family="llama")
    attention, expected = (each.model.layers[0].self_attn for each in (model, fresh))
    x = torch.randn(4, 256).bfloat16()
    attention.q_proj(x)
    assert torch.equal(attention.k_proj(x + 1), expected.k_proj(x + 1))
    attention.q_proj(x)
    x *= 3
    assert torch.equal(attention.k_proj(x), expected.k_proj(x.clone()))
    for each in (attention, expected):
        each.v_proj.weight.data *= 3
    assert torch.equal(attention.k_proj(x), expected.k_proj(x.clone()))
    with torch.no_grad():
        attention.q_proj(x.requires_grad_())
    assert torch.autograd.grad(attention.k_proj(x).sum(), x)[0].any()


def test_a_step_before_the_backward_pass_is_an_error():
    model = trainer()
    loss = logprobs(model, tokens()).sum()
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.mul_(2)
    with pytest.raises(QrefitError, match=r"o_proj\.weight changed between"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing_and_rounds_no_more_often(made, reentrant):
    plain, model = trainer(), trainer()
    expected = gradients(plain, tokens())
    made.clear()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(gradients(model, tokens()), expected)
    assert len(made) == 12
    assert torch.equal(model.state_dict()[STATE], plain.state_dict()[STATE])


def test_a_sync_between_forward_and_backward_leaves_the_recomputation_alone(folder_of):
    plain, model = tiny_model("llama").train(), tiny_model("llama").train()
    for each in (plain, model):
        qrefit.enable_qat(each, NVFP4)
    model.model.layers[0].mlp.down_proj(torch.full((1, 256), 1e6).bfloat16())  # So that the new scale matters.
    model.gradient_checkpointing_enable()
    loss = logprobs(model, tokens()).sum()
    with qrefit.connect(qrefit.EmbeddedEngine(folder_of("llama"), NVFP4, device="cpu")) as link:
        link.sync(model)
    loss.backward()
    assert_same({name: weight.grad for name, weight in model.named_parameters()}, gradients(plain, tokens()))
    assert not torch.equal(logprobs(model, tokens()), logprobs(plain, tokens()))


# The `kernels` package, which transformers installs, sets a global in each attention layer.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_one_compiled_graph_rounds_observes_and_saves_no_rounded_weight(checkpointing):
    torch._dynamo.reset()
    plain, model, graphs = trainer(), trainer(), []
    if checkpointing:
        model.gradient_checkpointing_enable()

    def keep(graph, inputs):
        graphs.append(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    # Inductor's way of choosing what to save, without its slow code generation.
    views = get_decompositions([torch.ops.aten.transpose.int])
    backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition, decompositions=views)
    model.compile(fullgraph=True, backend=backend)
    assert_same(gradients(model, tokens()), gradients(plain, tokens()))
    assert torch.equal(model.state_dict()[STATE], plain.state_dict()[STATE])
    for each in (plain, model):
        each._qrefit_scales.adopt(each._qrefit_scales.state().proposed)
    assert_same(gradients(model, tokens()), gradients(plain, tokens()))
    rounded = [[node for node in graph.graph.nodes if "qat_weight" in str(node.target)] for graph in graphs]
    assert list(map(len, rounded)) == [6, 6]


def test_layers_share_a_compiled_graph_which_follows_the_switch():
    torch._dynamo.reset()
    model, graphs = tiny_model("llama"), []
    before = logprobs(model, tokens())

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in model.model.layers:
        layer.mlp.compile(fullgraph=True, backend=backend)
    assert torch.equal(logprobs(model, tokens()), before)
    qrefit.enable_qat(model, Recipe("nvfp4", ignore=["self_attn"]))
    assert not torch.equal(logprobs(model, tokens()), before)
    qrefit.disable_qat(model)
    assert torch.equal(logprobs(model, tokens()), before)
    assert len(graphs) == 2


def test_qat_can_be_switched_off_before_a_compiled_backward_pass():
    torch._dynamo.reset()
    plain, model = trainer(family="llama"), trainer(family="llama")
    model.model.layers[0].mlp.down_proj.compile(backend="aot_eager")
    loss = logprobs(model, tokens()).sum()
    qrefit.disable_qat(model)
    gc.collect()
    loss.backward()
    logprobs(plain, tokens()).sum().backward()
    assert torch.equal(model.model.embed_tokens.weight.grad, plain.model.embed_tokens.weight.grad)


@pytest.mark.gpu
def test_inductor_on_a_gpu():
    torch._dynamo.reset()
    plain, model = (trainer(family="llama").cuda().model.layers[0].mlp for _ in range(2))
    model.compile(fullgraph=True)
    x = torch.randn(64, 256, dtype=torch.bfloat16, device="cuda")
    ours, theirs = (
        torch.autograd.grad(each(x).float().square().sum(), each.up_proj.weight)[0] for each in (model, plain)
    )
    # Inductor rounds between fused steps less often than eager PyTorch does.
    assert (ours - theirs).float().norm() < 0.05 * theirs.float().norm()
    assert model.down_proj.forward.__self__.weights["weight"].site.observed() is not None


@pytest.mark.gpu
def test_cuda_graphs_follow_new_scales_and_weights():
    torch._dynamo.reset()
    models = [trainer(family="llama").cuda() for _ in range(2)]
    layers = [model.model.layers[0].mlp.down_proj for model in models]
    forwards = layers[0], torch.compile(lambda x: layers[1](x * 2) * 2, fullgraph=True, mode="reduce-overhead")
    for step in range(5):
        x = torch.randn(64, layers[0].in_features, dtype=torch.bfloat16, device="cuda") * 64**step
        with torch.no_grad():
            assert torch.equal(forwards[0](x * 2) * 2, forwards[1](x))
        states = [model._qrefit_scales.state() for model in models]
        assert states[0] == states[1]
        for model, layer in zip(models, layers, strict=True):
            model._qrefit_scales.adopt(states[0].proposed)
            layer.weight.data *= 1.3
