"""Syncs that read the real megatron-core's shards in place. `test_two_ranks.py` runs this on two ranks at once."""

import contextlib
import copy
import functools
import tempfile

import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import experts
from torch import nn

import qrefit
from qrefit import Recipe, SyncError
from tests import drafts
from tests.live import differing, live_bytes
from tests.megatron.bridge import build, checkpoint
from tests.megatron.on_each_rank import HEADS, TOKENS, Scaled, distance, in_parallel, logits, with_delta_net
from tests.tiny_models import tiny_model

pytestmark = [pytest.mark.usefixtures("ranks"), pytest.mark.filterwarnings("ignore:Tensor parallelism cuts")]

FP8, NVFP4 = Recipe("fp8", "fp8"), Recipe("nvfp4", "nvfp4")
DEEP = HEADS | {"num_hidden_layers": 4}
TIED = {"tie_word_embeddings": True}
QWEN = {"qk_layernorm": True}
DEEPSEEK = QWEN | {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}


@functools.cache
def folder(family, trained, **sizes):
    """That of the trainer's checkpoint, or of other weights."""
    saved = tempfile.TemporaryDirectory()
    (checkpoint(family, **sizes)[0] if trained else tiny_model(family, 1, **sizes)).save_pretrained(saved.name)
    return saved


@contextlib.contextmanager
def linked(family, sizes, recipe):
    """A link, and on the first rank its engine, which starts from other weights."""
    engine = None
    if dist.get_rank() == 0:
        engine = qrefit.EmbeddedEngine(folder(family, False, **sizes).name, recipe, device="cpu")
    with qrefit.connect(engine, group=dist.group.WORLD) as link:
        yield link, engine


def assert_like_a_cold_load(model, family, sizes, recipe=FP8):
    with linked(family, sizes, recipe) as (link, engine):
        link.sync(model)
    found = [None]
    if engine is not None:
        cold = qrefit.EmbeddedEngine(folder(family, True, **sizes).name, recipe, device="cpu")
        found = [[name for name in differing(live_bytes(engine), live_bytes(cold)) if "visual" not in name]]
    dist.broadcast_object_list(found, 0)  # A rank that failed alone would leave the other waiting.
    assert found == [[]]


def chunks_of(family, sizes, layout, **settings):
    model, tensors = checkpoint(family, **sizes)
    return build(model.config, tensors, layout, **settings)


@pytest.mark.parametrize("recipe", [FP8, NVFP4], ids=["fp8", "nvfp4"])
@pytest.mark.parametrize(
    "family, sizes, layout, settings",
    [
        ("qwen3_moe", HEADS, "tensor", QWEN),
        ("qwen3_moe", HEADS, "both", QWEN | {"padding": 128}),
        ("qwen3_moe", DEEP, "pipeline", QWEN),
        ("deepseek_v3", {}, "tensor", DEEPSEEK),
        ("llama", HEADS | {"attention_bias": True, "mlp_bias": True}, "tensor", {"add_bias_linear": True}),
        ("mixtral", HEADS, "expert", {"moe_grouped_gemm": hasattr(experts, "GroupedMLP")}),
        ("mixtral", HEADS, "tensor", {"moe_grouped_gemm": hasattr(experts, "GroupedMLP")}),
    ],
)
def test_a_sync_equals_a_cold_load(family, sizes, layout, settings, recipe):
    assert_like_a_cold_load(chunks_of(family, sizes, layout, **settings), family, sizes, recipe)


@pytest.mark.parametrize("layout, sizes", [("tensor", HEADS), ("pipeline", DEEP)])
def test_tied_output_layers(layout, sizes):
    """With this much padding, the second of two tensor-parallel ranks has no token."""
    chunks = chunks_of("llama", sizes | TIED, layout, tied=True, padding=256)
    assert_like_a_cold_load([Float16Module(chunk.config, chunk) for chunk in chunks], "llama", sizes | TIED)
    with linked("llama", sizes | TIED, FP8) as (link, _), pytest.raises(SyncError, match="output layer of its own"):
        link.sync(chunks_of("llama", sizes | TIED, layout))


def test_a_tied_model_gives_an_untied_engine_its_embedding_twice():
    (model,) = chunks_of("llama", HEADS, "tensor", tied=True)
    with linked("llama", HEADS, FP8) as (link, engine):
        link.sync(model)
    if engine is not None:
        embedding = checkpoint("llama", **HEADS)[1]["model.embed_tokens.weight"]
        assert torch.equal(engine.live_tensors()["lm_head.weight"], embedding)


def centre_on_zero(norm, name="weight", shift=-1):
    """Makes a norm's attributes those of Transformer Engine's. In float32 the shift loses nothing."""
    if type(norm) is nn.RMSNorm:
        norm.__class__ = type("RMSNorm", (nn.Module,), {})
    norm.zero_centered_gamma = True
    getattr(norm, name).data = getattr(norm, name).data.float() + shift


@pytest.mark.parametrize("centred", [True, False])
def test_gated_attention_a_delta_net_and_a_checkpoint_with_zero_centred_norms(centred):
    """Of this family's norms, only the delta net's is not zero-centred. The frozen tower is passed over."""
    sizes = {"linear_num_value_heads": 8}
    (model,) = chunks_of("qwen3_5_moe", sizes, "tensor", edit_spec=with_delta_net, **QWEN)
    for name, norm in model.named_modules():
        if isinstance(norm, nn.RMSNorm) and centred:
            centre_on_zero(norm, shift=-name.endswith("out_norm"))
        elif isinstance(norm, nn.RMSNorm) and not name.endswith("out_norm"):
            norm.weight.data = norm.weight.data.float() + 1
    whole = nn.ModuleDict({"vision_model": nn.Linear(2, 2), "language_model": model})
    recipe = Recipe("nvfp4" if centred else "fp8", "fp8", frozen=["model.visual"])
    assert_like_a_cold_load(whole, "qwen3_5_moe", sizes, recipe)


def test_norms_within_linears():
    """Transformer Engine needs CUDA, so Megatron's own linears get the attributes of its fused ones."""
    (model,) = chunks_of("deepseek_v3", {}, "tensor", **DEEPSEEK)
    (dense,) = chunks_of("llama", HEADS, "tensor")
    first, only = model.decoder.layers[0], dense.decoder.layers[0]
    attention = first.self_attention
    moves = [
        (attention, "q_layernorm", attention.linear_q_up_proj),
        (attention, "kv_layernorm", attention.linear_kv_up_proj),
        (first, "pre_mlp_layernorm", first.mlp.linear_fc1),
        (only, "input_layernorm", only.self_attention.linear_qkv),
    ]
    for parent, name, linear in moves:
        linear.layer_norm_weight = getattr(parent, name).weight
        centre_on_zero(linear, "layer_norm_weight")
        setattr(parent, name, IdentityOp())
    assert_like_a_cold_load(model, "deepseek_v3", {})
    assert_like_a_cold_load(dense, "llama", HEADS)


@pytest.mark.parametrize("tied", [False, True])
def test_multi_token_prediction_is_passed_over(tied):
    """Its stage also has a copy of the embedding."""
    sizes = DEEP | TIED if tied else DEEP
    chunks = chunks_of("llama", sizes, "pipeline", tied=tied, mtp_num_layers=1)
    assert hasattr(chunks[1], "mtp") == hasattr(chunks[1], "embedding") == (dist.get_rank() == 1)
    assert_like_a_cold_load(chunks, "llama", sizes)


@pytest.mark.parametrize(
    ("family", "sizes", "layout", "settings", "layer", "ends"),
    [
        ("deepseek_v3", {}, "tensor", DEEPSEEK, "model.layers.2.", "enorm hnorm shared_head.norm eh_proj"),
        (
            "qwen3_moe",
            HEADS | {"num_hidden_layers": 2},
            "both",
            QWEN,
            "mtp.layers.0.",
            "pre_fc_norm_embedding pre_fc_norm_hidden norm fc",
        ),
    ],
)
def test_multi_token_prediction_refits_a_draft(family, sizes, layout, settings, layer, ends):
    model, tensors = checkpoint(family, **sizes)
    (chunk,) = chunks_of(family, sizes, layout, **settings, mtp_num_layers=1)
    depth, width = chunk.mtp.layers[0], model.config.hidden_size
    depth.transformer_layer.load_state_dict(chunk.decoder.layers[1].state_dict())
    draft = {layer + name.removeprefix("model.layers.1."): t for name, t in tensors.items() if ".layers.1." in name}
    generator = torch.Generator().manual_seed(0)
    for name, module in zip(
        ends.split(), (depth.enorm, depth.hnorm, depth.final_layernorm, depth.eh_proj), strict=True
    ):
        whole = torch.randn((width, 2 * width) if module is depth.eh_proj else (width,), generator=generator).bfloat16()
        module.weight.data.copy_(whole.chunk(2)[dist.get_rank()] if module is depth.eh_proj else whole)
        draft[f"{layer.removesuffix('layers.0.')}{name}.weight"] = whole
    engine = drafts.engine(model.config, draft) if dist.get_rank() == 0 else None
    with qrefit.connect(engine, group=dist.group.WORLD) as link:
        link.sync(chunk)
    found = [engine and drafts.differing(engine, tensors | draft)]
    dist.broadcast_object_list(found, 0)
    assert found == [[]]


@pytest.mark.parametrize("given", ["wrapped", "without hooks", "unwrapped"])
def test_parameters_that_the_optimizer_has_yet_to_gather(given):
    (model,) = chunks_of("qwen3_moe", HEADS, "data", **QWEN)
    settings = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
    wrapped = in_parallel(model, **settings, bucket_size=100_000)
    for group in (*wrapped.bucket_groups, *wrapped.expert_parallel_bucket_groups):
        for bucket in group.buckets:
            bucket.param_data.chunk(2)[1 - dist.get_rank()].fill_(100)
    if given == "without hooks":
        wrapped.disable_forward_pre_hook(param_sync=False)
    assert_like_a_cold_load(model if given == "unwrapped" else wrapped, "qwen3_moe", HEADS)


def test_what_has_no_place_is_refused_by_name_on_all_ranks():
    def refused(message, edit=None, sizes=HEADS, **settings):
        (model,) = chunks_of("llama", sizes, "tensor", **settings)
        if edit is not None and dist.get_rank() == 1:
            edit(model.decoder.layers[0])
        with pytest.raises(SyncError, match=message):
            link.sync(model)

    def scaled(specs):
        specs[0].submodules.self_attention.submodules.linear_proj = Scaled

    with linked("llama", HEADS, FP8) as (link, engine):
        before = engine and live_bytes(engine)
        refused(r"layers\.0\.scale cannot .* plain link", lambda layer: layer.register_buffer("scale", torch.ones(1)))
        refused(r"linear_proj\.weight cannot be read in place", edit_spec=scaled)
        refused(
            r"linear_qkv\.bias .* no model.layers.0.self_attn.q_proj.bias",
            sizes=HEADS | {"attention_bias": True},
            add_qkv_bias=True,
        )
        refused(r"make \[64, 256\], .*k_proj.weight is \[128, 256\]", sizes=HEADS | {"num_key_value_heads": 2})
        refused(r"word_embeddings.weight .* make \[128, 256\]", padding=-128)
        refused("has 2 layers, and the checkpoint 1", sizes=HEADS | {"num_hidden_layers": 2})
        refused("whether a LayerNorm1P adds 1", lambda layer: setattr(layer, "input_layernorm", LayerNorm1P(256)))
        refused("glu_interleave_size=32", lambda layer: setattr(layer.config, "moe_mlp_glu_interleave_size", 32))
        refused(r"fc2\.weight has no memory", lambda layer: layer.mlp.linear_fc2.weight.untyped_storage().resize_(0))
        assert engine is None or differing(before, live_bytes(engine)) == []


class LayerNorm1P(nn.RMSNorm):
    pass


def input_scales(engine):
    return {name: tensor.clone() for name, tensor in engine.live_tensors().items() if "input_scale" in name}


def test_activation_scales_travel_and_the_trainer_adopts_them():
    original, tensors = checkpoint("mixtral", **HEADS)
    reference = copy.deepcopy(original).float()
    (model,) = build(original.config, tensors, "both", dtype=torch.float32)
    qrefit.enable_qat(model, NVFP4, config=original.config)
    qrefit.enable_qat(reference, NVFP4)
    logits(model), reference(TOKENS)
    with linked("mixtral", HEADS, NVFP4) as (link, engine):
        link.sync(reference)
        expected = engine and live_bytes(engine)
    with linked("mixtral", HEADS, NVFP4) as (link, engine):
        link.sync(model)
        assert link.verify(model) == []
    assert engine is None or differing(live_bytes(engine), expected) == []
    assert distance(logits(model), reference(TOKENS).logits) < 1e-4


def test_each_stage_brings_its_own_activation_scales():
    config, chunks = checkpoint("llama", **DEEP)[0].config, chunks_of("llama", DEEP, "pipeline")
    qrefit.enable_qat(chunks, Recipe("nvfp4"), config=config)
    for chunk in chunks:
        (layer,) = chunk.decoder.layers
        layer.mlp.linear_fc2(torch.full((2, 1, 256), 448 * 6 * 2.0**-layer.layer_number, dtype=torch.bfloat16))
    with linked("llama", DEEP, Recipe("nvfp4")) as (link, engine):
        link.sync(chunks)
        if engine is not None:
            scales = [float(scale.max()) for name, scale in input_scales(engine).items() if "down_proj" in name]
            assert scales == [1 / 2, 1 / 4, 1 / 8, 1 / 16]
        for chunk in chunks:
            qrefit.enable_qat(chunk, Recipe("nvfp4"), config=config)
        with pytest.raises(SyncError, match="all of them in one call"):
            link.sync(chunks)


def test_qat_is_compared_with_the_engines_recipe():
    (model,) = chunks_of("mixtral", HEADS, "expert")
    config, wrapped = checkpoint("mixtral", **HEADS)[0].config, [in_parallel(model)]
    with linked("mixtral", HEADS, FP8) as (link, _):
        qrefit.enable_qat(wrapped, Recipe("fp8", "mxfp4"), config=config)
        with pytest.raises(SyncError, match="is not the engine's recipe"):
            link.sync(wrapped)
        qrefit.enable_qat(wrapped, link.recipe)
        with pytest.raises(SyncError, match=r"differ in .*w1.* as `config`"):
            link.sync(wrapped)
        qrefit.enable_qat(wrapped, link.recipe, config=config)
        link.sync(wrapped)
