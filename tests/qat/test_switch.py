"""Turning QAT on and off, and what a link says of it."""

import warnings

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import qrefit
from qrefit import EmbeddedEngine, QrefitError, Recipe, RecipeError, SyncError
from tests.tiny_models import tiny_model
from tests.trainers import assert_same, logprobs, tokens


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_parameters_and_keys_stay_and_all_is_undone(format):
    model = tiny_model("qwen3_moe")
    parameters, state, before = dict(model.named_parameters()), model.state_dict(), logprobs(model, tokens())
    attributes = [(type(module), set(vars(module))) for module in model.modules()]
    for recipe in (Recipe("fp8"), Recipe(format, format)):
        qrefit.enable_qat(model, recipe)
    assert not torch.equal(logprobs(model, tokens()), before)
    assert all(model.get_parameter(name) is weight for name, weight in parameters.items())
    assert list(model.state_dict()) == ["_qrefit_input_scales"] * (format == "nvfp4") + list(state)
    for _ in range(2):
        qrefit.disable_qat(model)
    assert_same(model.state_dict(), tiny_model("qwen3_moe").state_dict())
    assert [(type(module), set(vars(module))) for module in model.modules()] == attributes
    assert torch.equal(logprobs(model, tokens()), before)


def test_wrapped_layers_are_covered_and_generation_runs():
    plain, model = tiny_model("llama"), tiny_model("llama")
    model.model.layers[0].mlp.up_proj = checkpoint_wrapper(model.model.layers[0].mlp.up_proj)
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    for each in (plain, model):
        qrefit.enable_qat(each, Recipe("nvfp4"))
    with torch.inference_mode():
        assert torch.equal(*(each.generate(tokens(), max_new_tokens=2) for each in (plain, model)))
    assert torch.equal(logprobs(model, tokens()), logprobs(plain, tokens()))


def test_a_model_that_is_still_on_the_meta_device():
    plain, model = tiny_model("llama"), tiny_model("llama").to("meta")
    for each in (plain, model):
        qrefit.enable_qat(each, Recipe("nvfp4"))
    model.to_empty(device="cpu").load_state_dict(plain.state_dict())
    model.model.rotary_emb = plain.model.rotary_emb
    assert torch.equal(logprobs(model, tokens()), logprobs(plain, tokens()))


def test_accelerates_hooks_stay():
    hooks = pytest.importorskip("accelerate.hooks")
    plain, model = tiny_model("llama"), tiny_model("llama")
    before, mlp = logprobs(model, tokens()), model.model.layers[0].mlp
    hooks.add_hook_to_module(mlp.up_proj, hooks.AlignDevicesHook("cpu"))
    for each in (plain, model):
        qrefit.enable_qat(each, Recipe("mxfp4"))
    hooks.add_hook_to_module(mlp.down_proj, hooks.AlignDevicesHook("cpu"))
    assert torch.equal(logprobs(model, tokens()), logprobs(plain, tokens()))
    qrefit.disable_qat(model)
    assert torch.equal(logprobs(model, tokens()), before)


def test_what_cannot_be_covered_is_refused_and_nothing_changes():
    model = tiny_model("llama")
    before, mlp = logprobs(model, tokens()), model.model.layers[1].mlp
    with pytest.raises(RecipeError, match="is a str"):
        qrefit.enable_qat(model, "fp8")
    with pytest.raises(QrefitError, match="holds no transformers model"):
        qrefit.enable_qat(mlp, Recipe("fp8"))
    with pytest.raises(RecipeError, match="int3"):
        qrefit.enable_qat(model, Recipe("fp8"), weight_only=["int3"])
    mlp.up_proj.forward = lambda x: x @ mlp.up_proj.weight.T
    with pytest.raises(QrefitError, match="replaced the forward pass"):
        qrefit.enable_qat(model, Recipe("fp8"))
    del mlp.up_proj.forward
    torch.nn.utils.parametrize.register_parametrization(mlp.up_proj, "weight", torch.nn.Identity())
    with pytest.raises(QrefitError, match=r"layers\.1\.mlp\.up_proj\.weight is no plain parameter"):
        qrefit.enable_qat(model, Recipe("fp8"))
    assert torch.equal(logprobs(model, tokens()), before)


@pytest.mark.parametrize(
    "recipe", [Recipe("mxfp8"), Recipe("mxfp4", ignore=["down_proj"]), Recipe("mxfp4", scale_rule="floor")]
)
def test_qat_on_other_layers_or_rules_than_the_engines_is_an_error(folder_of, recipe):
    model, engine = tiny_model("llama"), EmbeddedEngine(folder_of("llama"), Recipe("mxfp4"), device="cpu")
    qrefit.enable_qat(model, recipe)
    with qrefit.connect(engine) as link:
        with pytest.raises(SyncError, match=r"QAT \(here\).*down_proj.*Nothing changed"):
            link.sync(model)
        assert engine.version == 0
        qrefit.enable_qat(model, link.recipe)
        assert link.sync(model).version == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kernels", [False, {"linear": True, "moe": False}])
def test_a_links_recipe_follows_the_kernels_and_connects_again(folder_of, kernels):
    model, launched = tiny_model("qwen3_moe"), Recipe("nvfp4", "nvfp4")
    engine = EmbeddedEngine(folder_of("qwen3_moe"), launched, device="cpu")
    vars(engine._manifest)["kernels"] = kernels  # As an engine on Marlin says in its handshake.
    with qrefit.connect(engine, launched) as link:
        served = link.recipe
    assert served == Recipe("nvfp4", "nvfp4", activations=kernels)
    qrefit.enable_qat(model, served)
    qrefit.calibrate(model, launched, [tokens()])
    with qrefit.connect(engine, served) as link:
        link.sync(model)
        qrefit.enable_qat(model, launched)
        with pytest.warns(UserWarning, match="kernel leaves them alone"):
            link.sync(model)


@pytest.mark.parametrize(
    ("engine_rounds", "handshake", "trainer_rounds", "weight_only", "message"),
    [
        (True, [], True, [], None),
        (True, ["mxfp4"], True, [], "kernel leaves them alone"),
        (False, [], True, [], "kernel leaves them alone"),
        (True, [], False, [], "QAT leaves them alone"),
        (True, [], True, ["MXFP4"], "QAT leaves them alone"),
        (True, ["mxfp4"], False, [], None),
        (True, ["mxfp4"], True, ["mxfp4"], None),
    ],
)
def test_a_link_warns_once_of_activations(folder_of, engine_rounds, handshake, trainer_rounds, weight_only, message):
    model = tiny_model("llama")
    engine = EmbeddedEngine(folder_of("llama"), Recipe("mxfp4", activations=engine_rounds), device="cpu")
    qrefit.enable_qat(model, Recipe("mxfp4", activations=trainer_rounds), weight_only=weight_only)
    with qrefit.connect(engine) as link, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        link._replicas[0].hello["weight_only"] = handshake
        link.sync(model)
        link.sync(model)
    said = [str(warning.message) for warning in caught if "QAT" in str(warning.message)]
    assert [message in text for text in said] == [True] * bool(message)
    same = torch.equal(logprobs(model, tokens()), engine.logprobs(tokens()))
    assert same == (engine_rounds == (trainer_rounds and not weight_only))


@pytest.mark.filterwarnings("ignore:.*matches nothing")
@pytest.mark.parametrize("pattern", ["model.language_model.layers.0", "model.layers.0", "layers.0"])
def test_a_text_only_trainer_must_cover_the_engines_layers(folder_of, pattern):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of("qwen3_5_moe"))
    recipe = Recipe("mxfp8", "mxfp4", [pattern], frozen=["visual"])
    engine = EmbeddedEngine(folder_of("qwen3_5_moe"), recipe, device="cpu")
    qrefit.enable_qat(model, recipe)
    with qrefit.connect(engine) as link:
        if pattern == "layers.0":
            link.sync(model)
            assert torch.equal(logprobs(model, tokens()), engine.logprobs(tokens()))
        else:
            with pytest.raises(SyncError, match=r"QAT and the engine differ in model.language_model.layers.0"):
                link.sync(model)


def test_float32_masters_must_be_rounded_to_the_engines_dtype(tmp_path):
    tiny_model("llama").half().save_pretrained(tmp_path)
    recipe = Recipe("mxfp4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    qrefit.enable_qat(model, recipe)
    with qrefit.connect(EmbeddedEngine(tmp_path, recipe, device="cpu")) as link:
        with pytest.raises(SyncError, match=r"set model\.config\.dtype = torch\.float16"):
            link.sync(model)
        model.config.dtype = torch.float16
        qrefit.enable_qat(model, recipe)
        link.sync(model)
        qrefit.enable_qat(model.bfloat16(), recipe)
        link.sync(model)
