"""NVFP4 activation scales: observed, calibrated, sent, saved and resumed."""

import copy
import io
import json
import math

import pytest
import torch
from safetensors.torch import load_file

import qrefit
from qrefit import EmbeddedEngine, QrefitError, Recipe, RecipeError, SyncError
from qrefit._mismatch.prompts import Prompt
from qrefit._mismatch.study import Study
from qrefit._mismatch.trainer import with_qat
from qrefit._weights import named_tensors
from tests.tiny_models import tiny_model
from tests.trainers import engine_scales, logprobs, tokens

RECIPE = Recipe("nvfp4", "nvfp4")
STATE = "_qrefit_input_scales"
DOWN = "model.layers.1.mlp.experts.{}.down_proj.weight"


def in_use(weights):
    return {name: float(scale) for name, scale in named_tensors(weights).input_scales.items()}


@pytest.fixture
def model():
    model = tiny_model("qwen3_moe")
    qrefit.enable_qat(model, RECIPE)
    logprobs(model, tokens())
    return model


@pytest.fixture
def engine(folder_of):
    return EmbeddedEngine(folder_of("qwen3_moe"), RECIPE, device="cpu")


@pytest.fixture
def link(engine):
    with qrefit.connect(engine) as link:
        yield link


def agree(model, engine):
    return torch.equal(logprobs(model, tokens(1)), engine.logprobs(tokens(1)))


def test_a_scale_is_the_smallest_power_of_two_that_saturates_nothing(model, link):
    peaks, attention = [], model.model.layers[1].self_attn
    attention.o_proj.register_forward_pre_hook(lambda _, args: peaks.append(float(args[0].abs().max())))
    for seed in range(3):
        logprobs(model, tokens(seed))
    link.sync(model)
    scale = in_use(model)["model.layers.1.self_attn.o_proj.weight"]
    assert math.log2(scale).is_integer() and scale / 2 < max(peaks) / (448 * 6) <= scale


def test_only_a_committed_sync_changes_the_scales_in_use(model, engine, link):
    assert set(in_use(model).values()) == {1.0} and agree(model, engine)
    assert link.verify(model) == []
    broken = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    with pytest.raises(SyncError, match="lm_head"):
        link.sync(broken)
    assert set(in_use(model).values()) == {1.0} and agree(model, engine)
    link.sync(model)
    assert set(in_use(model).values()) == set(engine_scales(engine).values()) and max(in_use(model).values()) < 1
    assert agree(model, engine) and link.verify(model) == []


def test_scales_rise_at_once_fall_by_halves_and_stay_without_news(model, link):
    name, linear = "model.layers.0.self_attn.o_proj.weight", model.model.layers[0].self_attn.o_proj
    found = []
    for peak in (2688 * 8, 1, 1, None, math.inf, math.nan, 0, 2688 * 4):
        if peak is not None:
            linear(torch.full((1, 256), peak, dtype=torch.bfloat16))
        link.sync(model)
        found.append(in_use(model)[name])
    assert found == [8, 4, 2, 2, 2, 2, 2, 4]


def test_experts_that_saw_no_token_and_fused_matrices_have_the_others_scale():
    model = tiny_model("qwen3_moe")
    qrefit.calibrate(model, RECIPE, [torch.tensor([[5]])])  # One token goes to two experts of four.
    written = {
        name: float(tensor)
        for name, tensor in qrefit.export(model, RECIPE, dialect="modelopt")
        if "input" in name.rpartition(".")[2]
    }
    for parts in (("mlp", "gate_proj", "up_proj"), ("mlp", "down_proj"), ("self_attn", "q_proj", "k_proj", "v_proj")):
        shared = [value for name, value in written.items() if f"0.{parts[0]}" in name and name.split(".")[-2] in parts]
        assert len(shared) >= 3 and len(set(shared)) == 1 and 0 < shared[0] < 1


FORMS = {
    "state_dict": lambda state: state,
    "reversed list": lambda state: list(state.items())[::-1],
    "stream of BF16 copies": lambda state: (
        (name, tensor.to(torch.bfloat16, copy=True)) for name, tensor in state.items()
    ),
    "DDP's names": lambda state: {f"module.{name}": tensor for name, tensor in state.items()},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.filterwarnings("ignore:Several models")
def test_scales_travel_in_a_state_dict_and_the_model_hears_of_the_commit(model, engine, link, form):
    bystander = copy.deepcopy(model)
    bystander.state_dict()
    state = model.state_dict()
    link.sync(form(state))
    assert max(engine_scales(engine).values()) < 1 and agree(model, engine)
    assert link.verify(form(state)) == []
    assert set(in_use(bystander).values()) == {1.0}


def test_of_two_models_in_one_state_the_one_that_was_synced_hears_of_it(model, engine, link):
    state, bystander = model.state_dict(), copy.deepcopy(model)
    bystander.state_dict()
    link.sync(state)
    assert agree(model, engine) and set(in_use(bystander).values()) == {1.0}
    with pytest.warns(UserWarning, match="Several models"):
        link.sync(copy.deepcopy(state))


def test_mismatch_scores_a_served_checkpoint_with_its_scales(model, tmp_path):
    scales = model._qrefit_scales
    scales.adopt(dict.fromkeys(scales.state().in_use, -12))  # These saturate, so they show.
    model.save_pretrained(tmp_path)
    study = Study(tmp_path, [Prompt([1, 2, 3], "A prompt")], sequences=1, max_tokens=4, device="cpu")
    recipe = study.prepare_server(EmbeddedEngine(tmp_path, RECIPE, device="cpu"))
    with with_qat(study.trainer, recipe, study.scales.get(recipe)):
        assert torch.equal(logprobs(study.trainer, tokens()), logprobs(model, tokens()))


def test_scales_that_come_late_in_a_stream_or_not_at_all_are_reported(model, engine, link):
    with pytest.raises(SyncError, match="Put it first"):
        link.sync(iter([*model.named_parameters(), (STATE, model.state_dict()[STATE])]))
    link.sync(model)
    with pytest.warns(UserWarning, match="without NVFP4 activation scales"):
        link.sync(model.named_parameters())


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=isinstance(value, dict))


def resumed(model):
    fresh = tiny_model("qwen3_moe", 5)
    qrefit.enable_qat(fresh, RECIPE)
    fresh.load_state_dict(through_a_file(model.state_dict()))
    return fresh


@pytest.mark.parametrize("duplicate", [resumed, copy.deepcopy, through_a_file])
def test_a_copy_has_the_scales_and_observations_and_goes_its_own_way(model, engine, link, duplicate):
    link.sync(model)
    model.model.layers[0].self_attn.o_proj(torch.full((1, 256), 2688.0).bfloat16())
    other, before = duplicate(model), model.state_dict()[STATE]
    assert torch.equal(other.state_dict()[STATE], before) and agree(other, engine)
    other.model.layers[0].self_attn.k_proj.weight.data *= 3
    link.sync(other)
    assert in_use(other)["model.layers.0.self_attn.o_proj.weight"] == 1 and agree(other, engine)
    qrefit.disable_qat(other)
    assert STATE not in other.state_dict() and torch.equal(model.state_dict()[STATE], before)


def test_weights_without_scales_load_and_casts_keep_the_scales(model, link):
    link.sync(model)
    before, shape = in_use(model), model.state_dict()[STATE].shape
    model.load_state_dict(tiny_model("qwen3_moe", 2).state_dict())
    assert in_use(model.half().float()) == before
    qrefit.disable_qat(model)
    qrefit.enable_qat(model, RECIPE)
    assert model.state_dict()[STATE].shape == shape


def as_state(text):
    return {STATE: torch.tensor(list(text.encode()), dtype=torch.uint8)}


def test_the_first_saved_form_stays_readable(model):
    saved = '{"version":1,"synced":true,"exponents":{"model.layers.1.mlp.experts.{}.down_proj.weight":[-9,null]}}  '
    model.load_state_dict(as_state(saved), strict=False)
    assert in_use(model)[DOWN] == 2**-9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"version": 2}), "version 2.*Update qrefit"),
        (json.dumps({"version": 1, "synced": True, "exponents": {DOWN: [900, None]}}), "900 is no exponent"),
        ("[" * 100_000, "no readable"),
        ("", "no readable"),
    ],
    ids=["newer", "range", "nested", "empty"],
)
def test_an_unreadable_state_is_refused(model, text, message):
    with pytest.raises(QrefitError, match=message):
        model.load_state_dict(as_state(text), strict=False)


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_a_saved_checkpoint_computes_as_the_trainer_does(model, tmp_path, dialect):
    qrefit.calibrate(model, RECIPE, [tokens()])
    qrefit.save(model, RECIPE, tmp_path / "out", dialect=dialect)
    assert not any(STATE in load_file(file) for file in (tmp_path / "out").glob("*.safetensors"))
    engine = EmbeddedEngine(tmp_path / "out", RECIPE, device="cpu")
    assert set(engine_scales(engine).values()) == set(in_use(model).values())
    assert dialect != "modelopt" or agree(model, engine)


def test_save_pretrained_keeps_master_weights_and_scales(model, link, tmp_path):
    link.sync(model)
    model.save_pretrained(tmp_path)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert torch.equal(load_file(tmp_path / "model.safetensors")[name], tiny_model("qwen3_moe").get_parameter(name))
    assert agree(model, EmbeddedEngine(tmp_path, RECIPE, device="cpu"))


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("configured", [False, True])
def test_export_finds_the_scales_in_a_stream(family, configured):
    model = tiny_model(family)
    qrefit.calibrate(model, RECIPE, [tokens()])
    pairs = qrefit.export(
        iter(model.state_dict().items()), RECIPE, dialect="modelopt", config=model if configured else None
    )
    written = {float(tensor) for name, tensor in pairs if name.endswith(".input_scale")}
    assert written == set(in_use(model).values())


def test_calibration_without_qat_leaves_only_scales(engine, link):
    model = tiny_model("qwen3_moe").train()
    before = logprobs(model, tokens())
    qrefit.calibrate(model, RECIPE, iter([tokens(), {"input_ids": tokens(1)}, [5, 6, 7]]))
    assert model.training and torch.equal(logprobs(model, tokens()), before)
    link.sync(model)
    assert max(engine_scales(engine).values()) < 1
    qrefit.enable_qat(model, RECIPE)
    assert agree(model, engine)


def test_calibration_after_a_sync_waits_for_the_next(model, engine, link):
    link.sync(model)
    before = in_use(model)
    model.model.layers[1].post_attention_layernorm.weight.data *= 16
    qrefit.calibrate(model, RECIPE, [tokens()])
    assert in_use(model) == before
    link.sync(model)
    assert in_use(model)[DOWN] > before[DOWN] and agree(model, engine)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "nothing to calibrate"),
        (["text"], "Tokenize"),
        (tokens(), "list of batches"),
        ([torch.ones(2, 2)], "float32"),
    ],
)
def test_a_failed_calibration_changes_nothing(batches, message):
    model = tiny_model("llama")
    for _ in range(2):
        before = model.state_dict()
        with pytest.raises(QrefitError, match=message):
            qrefit.calibrate(model, RECIPE, batches)
        assert list(model.state_dict()) == list(before) and in_use(model) == in_use(before)
        assert torch.equal(logprobs(model, tokens()), logprobs(tiny_model("llama"), tokens()))
        qrefit.calibrate(model, RECIPE, [tokens()])


def test_calibration_refuses_overflow_and_another_recipe(model):
    with pytest.raises(RecipeError, match="has QAT under"):
        qrefit.calibrate(model, Recipe("nvfp4"), [tokens()])
    model.model.layers[0].input_layernorm.weight.data[0] = math.inf
    with pytest.raises(QrefitError, match=r"layers\.0\.self_attn\.q_proj.*NaN or infinity"):
        qrefit.calibrate(model, RECIPE, [tokens()])


def test_calibration_takes_a_tokenizers_lists_and_refuses_foreign_tokens():
    models, recipe = [tiny_model("llama") for _ in range(2)], Recipe("nvfp4")
    qrefit.calibrate(models[0], recipe, [{"input_ids": [[1, 9]], "attention_mask": [[1, 1]]}])
    qrefit.calibrate(models[1], recipe, [torch.tensor([1, 9])])
    assert models[0]._qrefit_scales.state() == models[1]._qrefit_scales.state()
    with pytest.raises(qrefit.QrefitError, match="outside the model's"):
        qrefit.calibrate(models[0], recipe, [[1, 10**6]])
