"""Whatever wraps a model, a plain model that is given the walk's tensors computes what the wrapped one does."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from qrefit import QrefitError
from qrefit._weights import model_of, named_tensors, unwrap_name

peft = pytest.importorskip("peft")

IDS = torch.arange(24).view(2, 12)
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def plain(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "attention_bias": True}
    config = Qwen3MoeConfig(vocab_size=40, num_hidden_layers=2, initializer_range=0.2, **sizes, **heads, **changes)
    return Qwen3MoeForCausalLM(config).eval()


def train(model):
    """Moves whatever an optimizer would."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def lora(model=None, **options):
    options.setdefault("target_modules", ["q_proj", "o_proj"])
    return train(peft.get_peft_model(model or plain(), peft.LoraConfig(r=4, lora_alpha=12, **options)))


def assert_same_function(wrapped, *, changed=True, **config):
    before = copy.deepcopy(wrapped.state_dict())
    fresh = plain(**config)
    original = fresh(IDS).logits
    fresh.load_state_dict({name: tensor.clone() for name, tensor in named_tensors(wrapped).items})
    torch.testing.assert_close(wrapped.state_dict(), before, rtol=0, atol=0)
    expected = wrapped.eval()(IDS).logits
    torch.testing.assert_close(fresh(IDS).logits, expected, rtol=1e-3, atol=1e-3)
    assert torch.allclose(expected, original, atol=1e-3) != changed


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_plain_model_gives_its_state_dict_without_copies():
    model = plain()
    model.register_buffer("kept", torch.ones(2))
    found = named_tensors(model)
    assert not found.borrowed
    assert {n: t.data_ptr() for n, t in found.items} == {n: t.data_ptr() for n, t in model.state_dict().items()}


def test_ddp_compile_and_checkpointing_leave_no_trace(one_rank):
    model = plain()
    expected = model.state_dict(keep_vars=True)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
    found = dict(named_tensors(wrapped).items)
    assert found.keys() == expected.keys()
    assert all(found[name] is expected[name] for name in found)
    assert model_of(wrapped) is model
    assert [unwrap_name(name) for name, _ in wrapped.named_parameters()] == list(expected)


@pytest.mark.parametrize("adapted", [False, True])
def test_fully_shard_is_gathered(one_rank, adapted):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = lora(use_dora=True) if adapted else plain()
    expected = {name: tensor.clone() for name, tensor in named_tensors(model).items}
    mesh = init_device_mesh("cpu", (1,))
    inner = model_of(model)
    for module in (inner.model.layers[0].self_attn.q_proj, *inner.model.layers, model):
        fully_shard(module, mesh=mesh)
    for weights in [model] if adapted else [model, model.state_dict(), model.named_parameters()]:
        found = dict(named_tensors(weights).items)
        assert {type(tensor) for tensor in found.values()} <= {torch.Tensor, nn.Parameter}
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "apply",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_computed_weight_arrives(apply):
    model = plain().requires_grad_(False)
    apply(model.model.layers[0].self_attn.v_proj.requires_grad_(True))
    assert_same_function(train(model).train())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"use_rslora": True},
        {"lora_bias": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": [], "target_parameters": EXPERTS},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"trainable_token_indices": [1, 5]},
    ],
    ids=str,
)
def test_lora_is_merged_on_the_way(options):
    model = lora(**options)
    assert named_tensors(model).borrowed
    assert_same_function(model)


def test_lora_over_weight_norm():
    model = plain()
    parametrizations.weight_norm(model.model.layers[0].self_attn.q_proj)
    assert_same_function(lora(model))


def test_other_mergeable_adapters():
    config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    assert_same_function(train(peft.get_peft_model(plain(), config)))


def test_only_active_adapters_count():
    model = lora(modules_to_save=["lm_head"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    model.set_adapter("other")
    assert_same_function(train(model))
    model.set_adapter("default")
    assert_same_function(model)
    with model.disable_adapter():
        assert_same_function(model, changed=False)


def test_two_active_adapters_add_up():
    model = lora()
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    model.base_model.set_adapter(["default", "other"])
    assert_same_function(train(model))


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_merged_adapter_counts_once_and_not_at_all_when_disabled(use_dora):
    model = lora(use_dora=use_dora)
    model.merge_adapter()
    assert_same_function(model)
    with model.disable_adapter():
        assert_same_function(model, changed=False)


def test_an_adapter_added_by_transformers():
    model = plain()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    assert_same_function(train(model))


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}], ids=str)
def test_a_change_to_half_of_a_tied_pair_is_refused(options):
    with pytest.raises(QrefitError, match=r"lm_head\.weight and model\.embed_tokens\.weight are tied"):
        list(named_tensors(lora(plain(tie_word_embeddings=True), **options)).items)


def test_nan_in_half_of_a_tied_pair_is_refused():
    model = plain(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[0, 0] = torch.nan
    model.model.embed_tokens.double()
    with pytest.raises(QrefitError, match="are tied"):
        list(named_tensors(model).items)


def test_a_tied_pair_that_changes_together_arrives():
    model = lora(plain(tie_word_embeddings=True), modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    assert_same_function(model, tie_word_embeddings=True)


def test_what_cannot_be_merged_is_refused():
    prompted = peft.get_peft_model(plain(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(QrefitError, match="learns a prompt"):
        named_tensors(prompted)
    with pytest.raises(QrefitError, match="q_proj cannot be merged"):
        list(named_tensors(lora(task_type="CAUSAL_LM", alora_invocation_tokens=[3])).items)
    for bare in (lora().state_dict(), lora().named_parameters()):
        with pytest.raises(QrefitError, match=r"lora_A.*Pass the module itself"):
            list(named_tensors(bare).items)


@pytest.mark.parametrize(
    "name", ["lm_head.original_module.weight", "a.parametrizations.weight.original0", "a.weight_g", "a.lora_B.x.weight"]
)
def test_an_ingredient_has_no_plain_name(name):
    with pytest.raises(QrefitError, match="Pass the module itself"):
        unwrap_name(name)


def test_names_lose_their_decorations():
    name = "module._fsdp_wrapped_module.base_model.model.model.layers.0._fsdp_wrapped_module.q_proj.base_layer.weight"
    assert unwrap_name(name) == "model.layers.0.q_proj.weight"
    assert unwrap_name("model.module.weight_global_scale") == "model.module.weight_global_scale"


def test_only_one_pass_sources_are_borrowed():
    state = {"a": torch.ones(1)}
    assert [named_tensors(w).borrowed for w in (state, [*state.items()], iter(state.items()))] == [False, False, True]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, "not a NoneType"),
        ("folder", "not a str"),
        (nn.Linear(2, 2).parameters(), "one item is a Parameter"),
        ({"a": [1.0]}, "a is a list"),
        (nn.Linear(2, 2, device="meta"), "weight is on the meta device"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(QrefitError, match=message):
        list(named_tensors(weights).items)
