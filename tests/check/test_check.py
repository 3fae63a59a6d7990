"""`link.check` passes a right engine in every format, and fails each kind of wrong one."""

import copy
import math

import peft
import pytest
import torch

import qrefit
from qrefit import Recipe
from qrefit._selftest.model import random_model
from tests import wrong_models
from tests.http_engine import serving
from tests.tiny_models import FAMILIES, tiny_config, tiny_model

WRONG = "does not compute this model"
RECIPES = {
    "bf16": Recipe(),
    "fp8": Recipe("fp8", "fp8"),
    "mxfp8": Recipe("mxfp8", "mxfp8"),
    "mxfp4": Recipe("mxfp4", "mxfp4"),
    "nvfp4": Recipe("nvfp4", "nvfp4"),
    "nvfp4 weights": Recipe("nvfp4", "nvfp4", activations=False),
}
FAULTS = [wrong_models.swap_gate_and_up, wrong_models.another_activation, wrong_models.stale_router]


@pytest.fixture(scope="module")
def start(folder_of):
    """`start(recipe, family)` gives a new engine, and the model that it was loaded from."""

    def start(recipe, family="qwen3_moe"):
        return qrefit.EmbeddedEngine(folder_of(family), RECIPES[recipe], device="cpu"), tiny_model(family)

    return start


@pytest.mark.filterwarnings("error:The check can tell little")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_right_engine_passes_with_and_without_qat_and_wrong_ones_fail(start, recipe):
    engine, model = start(recipe)
    with qrefit.connect(engine) as link:
        plain = link.check(model)
        assert 0 < plain.distance < plain.bound
        for fault in FAULTS:
            with pytest.raises(qrefit.QrefitError, match=WRONG):
                link.check(wrong_models.changed(model, fault))
        if recipe != "bf16":
            qrefit.enable_qat(model, link.recipe)
            assert link.check(model).k3 < plain.k3 / 2
        scale = "model.layers.1.mlp.experts.packed_down_proj.weight_scale"
        engine.live_tensors()[scale if recipe != "bf16" else "model.layers.1.mlp.experts.down_proj"].zero_()
        with pytest.raises(qrefit.QrefitError, match=WRONG):
            link.check(model)


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_false_alarm_on_any_family_or_prompts(start, family, recipe):
    engine, model = start(recipe, family)
    with qrefit.connect(engine) as link:
        for seed in range(4):
            report = link.check(model, torch.randint(250, (8, 12), generator=torch.Generator().manual_seed(seed)))
            assert report.distance < report.bound
        with pytest.raises(qrefit.QrefitError, match=WRONG):
            link.check(wrong_models.changed(model, wrong_models.another_activation))


def test_a_trainer_may_compute_in_bf16_for_an_engine_in_float16(tmp_path):
    model = tiny_model("llama")
    tiny_model("llama").half().save_pretrained(tmp_path)
    with qrefit.connect(qrefit.EmbeddedEngine(tmp_path, qrefit.Recipe(), device="cpu")) as link:
        assert link.check(model.bfloat16()).distance > 0
        with pytest.raises(qrefit.QrefitError, match=WRONG):
            link.check(wrong_models.changed(model, wrong_models.swap_gate_and_up))


def test_k3_is_that_of_the_tokens_that_the_engine_samples(start):
    engine, model = start("mxfp4")
    torch.manual_seed(0)
    prompts = torch.randint(250, (16, 16))
    tokens = engine.generate(prompts, do_sample=True, top_k=0, max_new_tokens=32, eos_token_id=None)
    with torch.no_grad(), qrefit.connect(engine) as link:
        ours = model(tokens).logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
        expected = qrefit.k3(ours[:, -32:], engine.logprobs(tokens)[:, -32:])
        assert link.check(model, prompts).k3 == pytest.approx(expected, rel=0.3)


def test_a_fault_that_only_decoding_meets_is_seen(start):
    engine, model = start("fp8")
    attention = engine._model.model.layers[0].self_attn
    attention.register_forward_hook(lambda _, args, out: (out[0] * 0.5, *out[1:]) if out[0].shape[1] == 1 else out)
    with qrefit.connect(engine) as link, pytest.raises(qrefit.QrefitError, match=r"^In decoding, the embedded engine"):
        link.check(model)


class FusedBlock(torch.nn.Module):
    """As a fused SwiGLU kernel leaves a block: no module applies the activation function."""

    def __init__(self, block):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = block.gate_proj, block.up_proj, block.down_proj

    def forward(self, x):
        return self.down_proj(torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.parametrize("fused", [True, False])
def test_another_activation_is_seen_where_the_trainer_has_no_module_for_it(start, fused):
    engine, model = start("nvfp4", "llama")
    for layer in model.model.layers:
        del layer.mlp.act_fn
        layer.mlp.act_fn = torch.nn.functional.silu
        layer.mlp = FusedBlock(layer.mlp) if fused else layer.mlp
    with qrefit.connect(engine) as link:
        link.check(model)
        wrong_models.another_activation(engine._model)
        with pytest.raises(qrefit.QrefitError, match="sharper activation function"):
            link.check(model)


def test_a_model_that_rounding_alone_scrambles_is_said_to_be_beyond_the_check(tmp_path):
    config = tiny_config("qwen3_moe", num_hidden_layers=6, num_experts=8).to_dict()
    (model := random_model(config, 1)).save_pretrained(tmp_path)
    engine = qrefit.EmbeddedEngine(tmp_path, RECIPES["nvfp4"], device="cpu")
    with qrefit.connect(engine) as link, pytest.warns(UserWarning, match="can tell little"):
        link.check(model)


def test_of_several_engines_the_wrong_one_is_named(start):
    (right, model), (wrong, _) = start("fp8"), start("fp8")
    with serving(right) as first, serving(wrong) as second, qrefit.connect([first.url, second.url]) as link:
        assert link.check(model).k3 > 0
        wrong.live_tensors()["model.layers.0.mlp.gate.weight"].neg_()
        with pytest.raises(qrefit.QrefitError, match=WRONG) as caught:
            link.check(model)
        assert second.url in str(caught.value) and first.url not in str(caught.value)

        wrong.live_tensors()["model.norm.weight"][0] = math.nan
        with pytest.raises(qrefit.QrefitError, match="NaN"):
            link.check(model)


def test_the_model_is_left_as_it_was(start):
    engine, model = start("nvfp4")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).train()
    qrefit.enable_qat(model, RECIPES["nvfp4"])
    tokens = torch.arange(8)[None]
    with qrefit.connect(engine) as link:
        link.sync(model)
        model(tokens, labels=tokens).loss.backward()

        def state():
            modules = [(each.training, dict(vars(each)), len(each._forward_hooks)) for each in model.modules()]
            grads = [each.grad for each in model.parameters() if each.grad is not None]
            modules = [(mode, own.keys(), own.get("forward"), hooks) for mode, own, hooks in modules]
            return modules, copy.deepcopy([*model.state_dict().values(), *grads, torch.get_rng_state()])

        modules, tensors = state()
        link.check(model)
        assert state()[0] == modules
        assert all(map(torch.equal, state()[1], tensors))
        with model.disable_adapter(), pytest.raises(qrefit.QrefitError, match=WRONG):
            link.check(model)
        assert state()[0] == modules
    assert engine.version == 1


def test_layers_that_qat_cannot_run_make_a_weaker_check_that_says_so(start):
    engine, model = start("mxfp8", "llama")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
    with qrefit.connect(engine) as link:
        with pytest.warns(UserWarning, match="sees only larger faults"):
            link.check(model)
        with pytest.warns(UserWarning), pytest.raises(qrefit.QrefitError, match=WRONG):
            link.check(wrong_models.changed(model, wrong_models.another_activation))


def test_prompts_may_have_any_lengths_and_bad_input_is_named(start):
    engine, model = start("bf16", "llama")
    with qrefit.connect(engine) as link:
        for prompts in ([7], [[1, 2, 3], [4]], torch.tensor([5, 6])):
            assert link.check(model, prompts).k3 < 1e-3
        bad = [("text", "Tokenize"), ([], "token ids"), ([[]], "token ids"), ([[0.5]], "float"), ([[256]], "0 to 255")]
        for prompts, cause in [*bad, ([[1]] * 65, "at most 64"), ([1] * 16385, "16,384")]:
            with pytest.raises(qrefit.QrefitError, match=cause):
                link.check(model, prompts)
        with pytest.raises(qrefit.QrefitError, match="holds no transformers model"):
            link.check(model.state_dict())
        with pytest.raises(qrefit.QrefitError, match="Pass the model that the engine serves"):
            link.check(tiny_model("llama", vocab_size=128))
        model.lm_head.weight.data[0, 0] = math.nan
        with pytest.raises(qrefit.QrefitError, match="trainer's own logits"):
            link.check(model)
        model.lm_head.weight.untyped_storage().resize_(0)
        with pytest.raises(qrefit.QrefitError, match=r"lm_head\.weight has no memory"):
            link.check(model)


def test_a_blocked_engine_says_so(start):
    engine, model = start("bf16", "llama")
    with qrefit.connect(engine, on_failure="block", bucket_bytes=1) as link:
        with pytest.raises(qrefit.SyncError):
            link.sync(iter(list(model.state_dict().items())[:-1]))
        with pytest.raises(qrefit.QrefitError, match="refuses to generate"):
            link.check(model)
