"""QAT on the real megatron-core. `test_two_ranks.py` runs this file on two ranks at once."""

import copy
import weakref
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import experts
from megatron.core.transformer.torch_norm import WrappedTorchNorm

import qrefit
from qrefit import QrefitError, Recipe, RecipeError
from tests.megatron.bridge import build, checkpoint, exported, load

FORMATS = ("fp8", "mxfp8", "mxfp4", "nvfp4", "int4")
TOKENS = torch.randint(256, (1, 16), generator=torch.Generator().manual_seed(0))
# Two query groups on each rank, with heads of half a block: q, k and v are interleaved within FP8's blocks.
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 1}

pytestmark = [
    pytest.mark.usefixtures("ranks"),
    pytest.mark.filterwarnings("ignore:Tensor parallelism cuts", "error:.*matches nothing"),
]


def logits(model):
    mask = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
    return model(TOKENS, torch.arange(16)[None], mask)


def step(model):
    output = logits(model)
    output.float().square().mean().backward()
    return output.detach()


def linears(chunk):
    kinds = (ColumnParallelLinear, RowParallelLinear)
    return {name: module for name, module in chunk.decoder.named_modules() if isinstance(module, kinds)}


def computed_with(linear):
    """The weight that Megatron's own product is given."""

    class Seen(Exception):
        pass

    def product(input, weight, **_):
        raise Seen(weight.detach().clone())

    linear._forward_impl = product
    with pytest.raises(Seen) as seen:
        linear(torch.ones(2, 1, linear.weight.shape[1], dtype=linear.weight.dtype))
    del linear._forward_impl
    return seen.value.args[0]


def pair(family, recipe, layout, sizes=HEADS, named=True, **settings):
    """Chunks under QAT, and plain chunks that have the dequantized export as their weights."""
    model, tensors = checkpoint(family, **sizes)
    chunks = build(model.config, tensors, layout, **settings)
    qrefit.enable_qat(chunks, recipe, config=model.config if named else None)
    return chunks, build(model.config, exported(model, recipe), layout, **settings)


def assert_same_weights(chunks, references):
    for chunk, reference in zip(chunks, references, strict=True):
        assert linears(chunk)
        for name, linear in linears(chunk).items():
            assert torch.equal(computed_with(linear), linears(reference)[name].weight), name


def assert_same_step(model, reference):
    assert torch.equal(step(model), step(reference))
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad), name


def test_qat_can_be_enabled_while_the_weights_are_offloaded():
    model, tensors = checkpoint("qwen3_moe", **HEADS)
    chunks, recipe = build(model.config, tensors, "tensor"), weight_only("mxfp4")
    storages = {weight.untyped_storage(): weight.untyped_storage().clone() for weight in chunks[0].parameters()}
    for storage in storages:
        storage.resize_(0)
    qrefit.enable_qat(chunks, recipe, config=model.config)
    for storage, saved in storages.items():
        storage.resize_(len(saved)).copy_(saved)
    assert_same_weights(chunks, build(model.config, exported(model, recipe), "tensor"))


def weight_only(format, **settings):
    return Recipe(format, format, activations=False, **settings)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", ["tensor", "expert", "both"])
def test_weights_are_the_exported_ones_and_gradients_pass_straight_through(layout, format):
    chunks, references = pair("qwen3_moe", weight_only(format), layout)
    assert_same_weights(chunks, references)
    assert_same_step(chunks[0], references[0])


@pytest.mark.skipif(not hasattr(experts, "GroupedMLP"), reason="this release has no legacy grouped experts")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", ["expert", "tensor"])
def test_grouped_experts(layout, format):
    chunks, references = pair("mixtral", weight_only(format), layout, moe_grouped_gemm=True)
    assert isinstance(chunks[0].decoder.layers[0].mlp.experts, experts.GroupedMLP)
    assert_same_step(chunks[0], references[0])


@pytest.mark.parametrize("format", FORMATS)
def test_latent_attention_and_shared_experts(format):
    assert_same_weights(*pair("deepseek_v3", weight_only(format), "tensor", {}))


def with_delta_net(specs):
    parts = gated_delta_net.GatedDeltaNetSubmodules(ColumnParallelLinear, WrappedTorchNorm, RowParallelLinear)
    specs[0] = copy.deepcopy(specs[0])
    specs[0].submodules.self_attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=parts)


@pytest.fixture
def delta_net():
    return {"sizes": {"linear_num_value_heads": 8}, "edit_spec": with_delta_net}


@pytest.mark.parametrize("ignore", [(), (r"re:.*linear_attn\.in_proj_[ab]$",)])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_gated_attention_and_delta_net(delta_net, format, ignore):
    assert_same_weights(*pair("qwen3_5_moe", weight_only(format, ignore=ignore), "tensor", **delta_net))


def test_ignored_rows_of_a_fused_linear_get_the_unrounded_input(delta_net):
    recipe = Recipe("mxfp8", ignore=[r"re:.*in_proj_[ab]$"])
    linear, plain = (
        chunks[0].decoder.layers[0].self_attention.in_proj
        for chunks in pair("qwen3_5_moe", recipe, "tensor", **delta_net)
    )
    x = torch.randn(4, 1, 256, generator=torch.Generator().manual_seed(dist.get_rank())).bfloat16()
    rounded = qrefit.quantize(x[:, 0], "mxfp8").dequantize(x.dtype)[:, None].requires_grad_()
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    output, expected = linear(ours)[0], torch.cat([plain(rounded)[0][..., :-8], plain(theirs)[0][..., -8:]], -1)
    torch.testing.assert_close(output, expected, atol=1e-5, rtol=1e-2)
    for each in (output, expected):
        each.float().square().sum().backward()
    assert distance(linear.weight.grad, plain.weight.grad) < 0.005
    assert distance(ours.grad, rounded.grad + theirs.grad) < 0.005


def test_a_block_that_two_ranks_share_is_rounded_whole():
    with pytest.warns(UserWarning, match="cuts through blocks.*q_proj"):
        chunks, references = pair("llama", weight_only("fp8"), "tensor", {"num_key_value_heads": 2})
    assert_same_weights(chunks, references)
    assert_same_step(chunks[0], references[0])


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_the_usual_names_are_assumed_without_a_config(family):
    recipe = weight_only("nvfp4", ignore=["lm_head", r"re:.*mlp\.gate$", "model.layers.1.self_attn.o_proj"])
    assert_same_weights(*pair(family, recipe, "tensor", {}, named=False))


def distance(ours, theirs):
    """The median row's relative error. A value on a rounding boundary may send a few rows elsewhere."""
    ours, theirs = ours.detach().float(), theirs.detach().float()
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", ["tensor", "both"])
def test_activations_are_rounded_as_in_transformers(layout, format):
    original, tensors = checkpoint("mixtral", **HEADS)
    recipe, reference = Recipe(format, format), copy.deepcopy(original).float()
    (model,) = build(original.config, tensors, layout, dtype=torch.float32)
    qrefit.enable_qat(model, recipe, config=original.config)
    qrefit.enable_qat(reference, recipe)
    expected = reference(TOKENS).logits
    assert distance(step(model), expected) < 1e-4
    qrefit.enable_qat(model, recipe, config=original.config, weight_only=[format])
    assert (distance(logits(model), expected) > 1e-2) == (format != "int4")  # INT4 rounds none.


@pytest.mark.skipif(not hasattr(experts, "GroupedMLP"), reason="this release has no legacy grouped experts")
def test_grouped_experts_round_activations_as_sequential_ones_do():
    grouped, sequential = (
        pair("mixtral", Recipe(moe="mxfp4"), "both", moe_grouped_gemm=flag)[0][0] for flag in (True, False)
    )
    assert distance(step(grouped), step(sequential)) < 1e-4
    routers = (model.decoder.layers[0].mlp.router.weight.grad.flatten() for model in (grouped, sequential))
    assert distance(*routers) < 1e-2


def in_parallel(model, **settings):
    wrapped = Float16Module(model.config, model)
    return DistributedDataParallel(model.config, DistributedDataParallelConfig(True, **settings), wrapped)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_gradients_accumulate_in_main_grad(fused, recompute):
    settings = {"gradient_accumulation_fusion": fused}
    if recompute:
        settings |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    pairs = pair("qwen3_moe", weight_only("nvfp4"), "both", **settings)
    models = [in_parallel(chunks[0], overlap_grad_reduce=True) for chunks in pairs]
    for model in models:
        with model.no_sync():
            step(model)
        step(model)
        model.finish_grad_sync()
    for (name, ours), theirs in zip(models[0].named_parameters(), models[1].parameters(), strict=True):
        assert ours.grad is None and ours.main_grad.any(), name
        assert ours.grad_added_to_main_grad == theirs.grad_added_to_main_grad, name
        assert torch.equal(ours.main_grad, theirs.main_grad), name


def test_no_rounded_weight_waits_for_the_backward_pass():
    (model,), _ = pair("qwen3_moe", Recipe("mxfp4", "mxfp4"), "both")
    linear, storages = model.decoder.layers[0].self_attention.linear_qkv, []
    product = linear._forward_impl

    def watched(weight, **arguments):
        storages.append(weakref.ref(weight.untyped_storage()))
        return product(weight=weight, **arguments)

    linear._forward_impl = watched
    output = logits(model)
    assert [storage() for storage in storages] == [None]
    output.sum().backward()
    assert linear.weight.grad.any()


def test_parameters_and_keys_stay_and_it_can_be_undone():
    original, tensors = checkpoint("qwen3_moe", **HEADS)
    (model,) = build(original.config, tensors, "both")
    wrapped, metadata = (
        Float16Module(model.config, model),
        {"dp_cp_group": parallel_state.get_data_parallel_group(True)},
    )

    def described():
        keys = list(model.state_dict()), list(model.sharded_state_dict(metadata=metadata))
        return keys, [(id(weight), float(weight.detach().float().sum())) for weight in model.parameters()]

    before, plain = described(), logits(model)
    qrefit.enable_qat(wrapped, Recipe("nvfp4", "nvfp4"))
    assert not torch.equal(step(model), plain)
    assert described() == before
    qrefit.disable_qat([wrapped])
    assert torch.equal(logits(model), plain)
    assert not any({"forward", "weight", "_qrefit_input_scales"} & set(vars(module)) for module in model.modules())


def test_it_follows_the_masters():
    _, tensors = checkpoint("qwen3_moe", **HEADS)
    (model,), references = pair("qwen3_moe", weight_only("nvfp4"), "both")
    load(model, {name: tensor * 3 for name, tensor in tensors.items()})
    with torch.inference_mode():
        logits(model)
    assert_same_weights([load(model, tensors)], references)


def test_activation_scales_reach_the_export_as_in_transformers():
    original, tensors = checkpoint("mixtral", **HEADS)
    recipe, reference = Recipe("nvfp4", "nvfp4"), copy.deepcopy(original).float()
    (model,) = build(original.config, tensors, "both", dtype=torch.float32)
    qrefit.enable_qat(model, recipe, config=original.config)
    qrefit.enable_qat(reference, recipe)
    logits(model), reference(TOKENS)
    stream = iter([*model._qrefit_input_scales(), *tensors.items()])
    reference._qrefit_scales.adopt(reference._qrefit_scales.state().proposed)
    ours, theirs = (
        {name: float(tensor) for name, tensor in pairs if name.endswith("input_scale")}
        for pairs in (
            qrefit.export(stream, recipe, dialect="modelopt", config=original.config),
            qrefit.export(reference, recipe, dialect="modelopt"),
        )
    )
    assert ours == theirs and len(ours) == 16 and max(ours.values()) < 1
    qrefit.enable_qat(model, recipe, config=original.config)
    assert distance(logits(model), reference(TOKENS).logits) < 1e-4


class Scaled(RowParallelLinear):
    def forward(self, x):
        return super().forward(2 * x)


def test_an_unknown_module_is_refused_by_name_unless_it_is_ignored():
    def edit(specs):
        specs[0].submodules.self_attention.submodules.linear_proj = Scaled

    original, tensors = checkpoint("qwen3_moe", **HEADS)
    (model,) = build(original.config, tensors, "both", edit)
    for config in (original.config, None):
        with pytest.raises(RecipeError, match=r"self_attention\.linear_proj.* a Scaled in a SelfAttention"):
            qrefit.enable_qat(model, Recipe("fp8"), config=config)
    assert not any("forward" in vars(module) for module in model.modules())
    qrefit.enable_qat(model, Recipe("fp8", ignore=["re:.*o_proj$"]), config=original.config)


def test_what_cannot_be_exact_is_refused():
    original, tensors = checkpoint("qwen3_moe", **HEADS)
    (model,), recipe = build(original.config, tensors, "both"), Recipe("fp8", "fp8")
    for changed, message in (
        ({"num_key_value_heads": 2}, r"k_proj.weight has shape \[128, 256\] in the checkpoint, but \[256, 256\]"),
        ({"num_experts": 8}, r"has shape \[8, 256, 256\] in the checkpoint, but \[4, 256, 256\]"),
        ({"num_hidden_layers": 2}, "has 1 layers, and the checkpoint 2"),
    ):
        with pytest.raises(RecipeError, match=message):
            qrefit.enable_qat(model, recipe, config=checkpoint("qwen3_moe", **HEADS | changed)[0].config)
    with pytest.raises(QrefitError, match="same number"):
        qrefit.enable_qat([model, model], recipe)
    with pytest.raises(QrefitError, match="holds no transformer layer"):
        qrefit.enable_qat(model.output_layer, recipe)
    with pytest.raises(RecipeError, match=r"Pass a qrefit\.Recipe"):
        qrefit.enable_qat(model, "fp8")

    qrefit.enable_qat(model, recipe)
    attention = model.decoder.layers[0].self_attention
    attention.linear_qkv = torch.nn.Sequential(attention.linear_qkv)
    with pytest.raises(QrefitError, match="wrapped in a Sequential after enable_qat"):
        logits(model)
    model.config.fp8 = "hybrid"
    with pytest.raises(QrefitError, match="fp8='hybrid' would quantize"):
        qrefit.enable_qat(model, recipe)


def test_a_split_through_the_inputs_of_a_block_is_refused():
    original, tensors = checkpoint("qwen3_moe", **HEADS, moe_intermediate_size=128)
    chunks = build(original.config, tensors, "tensor")
    with pytest.raises(RecipeError, match=r"64 inputs of .*down_proj.*expert_tensor_parallel_size"):
        qrefit.enable_qat(chunks, Recipe(moe="fp8"))


def test_a_shared_global_scale_waits_for_the_other_modules_parameters():
    """The distributed optimizer leaves each rank with only its own part of a stepped parameter."""
    (model,), (reference,) = pair("deepseek_v3", weight_only("nvfp4"), "data", {})
    attention = model.decoder.layers[0].self_attention
    mate = attention.linear_kv_down_proj.weight
    wrapped = in_parallel(
        model, use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True, bucket_size=1
    )
    mate.data.chunk(2)[1 - dist.get_rank()].fill_(100)
    expected = reference.decoder.layers[0].self_attention.linear_q_down_proj.weight
    for group in wrapped.bucket_groups:
        group.next_param_gather_bucket_group = None
    assert torch.equal(computed_with(attention.linear_q_down_proj), expected)


@pytest.mark.parametrize("named", [True, False])
def test_pipeline_chunks_go_by_the_layer_numbers_of_the_whole_model(named):
    recipe = weight_only("nvfp4", ignore=["model.layers.2.self_attn.o_proj", r"re:.*layers\.1\.mlp\.experts.*"])
    chunks, references = pair("qwen3_moe", recipe, "pipeline", {"num_hidden_layers": 4}, named)
    assert_same_weights(chunks, references)
    assert chunks[0]._qrefit_input_scales() == []

    qrefit.enable_qat(chunks, replace(recipe, activations=True))
    ((_, state),) = chunks[0]._qrefit_input_scales()
    assert all(f"layers.{number}.".encode() in state.numpy().tobytes() for number in range(4))
    qrefit.enable_qat(chunks[0], replace(recipe, activations=True))
    with pytest.raises(QrefitError, match="for 2 of 4 layers"):
        chunks[0]._qrefit_input_scales()
