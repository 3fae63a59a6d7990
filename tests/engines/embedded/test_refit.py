"""A refit of the embedded engine equals a cold load."""

import gc
import itertools

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM

import qrefit
from qrefit import EmbeddedEngine, Recipe, SyncError
from qrefit._formats import families
from tests.live import addresses, differing, live_bytes
from tests.tiny_models import FAMILIES, tiny_model

IDS = torch.arange(3, 19).view(2, 8)
PAIRS = list(itertools.product([None, *families()], repeat=2))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def assert_equals_cold_load(engine, folder, recipe):
    cold = EmbeddedEngine(folder, recipe)
    assert differing(live_bytes(engine), live_bytes(cold)) == []
    assert torch.equal(engine.logprobs(IDS), cold.logprobs(IDS))


@pytest.mark.parametrize(
    ("family", "linear", "moe"),
    [*(("qwen3_moe", *pair) for pair in PAIRS), *((family, "mxfp8", "nvfp4") for family in FAMILIES)],
)
def test_there_and_back_at_the_same_addresses(checkpoint, family, linear, moe):
    recipe = Recipe(linear, moe)
    engine = EmbeddedEngine(checkpoint(family), recipe)
    first, places = live_bytes(engine), addresses(engine)
    assert engine.version == 0
    with qrefit.connect(engine) as link:
        link.sync(tiny_model(family, seed=1))
        assert_equals_cold_load(engine, checkpoint(family, seed=1), recipe)
        assert differing(first, live_bytes(engine))
        engine.generate(IDS, max_new_tokens=2)
        link.sync(tiny_model(family))
    assert differing(first, live_bytes(engine)) == []
    assert (addresses(engine), engine.version) == (places, 2)


def test_an_engine_made_in_inference_mode_can_be_refitted(checkpoint):
    recipe = Recipe("nvfp4")
    with torch.inference_mode():
        engine = EmbeddedEngine(checkpoint("llama"), recipe)
    with qrefit.connect(engine) as link:
        link.sync(tiny_model("llama", seed=1))
    assert_equals_cold_load(engine, checkpoint("llama", seed=1), recipe)


def test_compiled_and_checkpointed_models_and_their_state_dicts_arrive(checkpoint):
    recipe = Recipe("fp8", "mxfp4")
    engine = EmbeddedEngine(checkpoint("mixtral"), recipe)
    with qrefit.connect(engine) as link:
        for seed, form in enumerate([lambda m: m, lambda m: m.state_dict(), lambda m: m.named_parameters()], 1):
            model = tiny_model("mixtral", seed)
            model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
            link.sync(form(torch.nn.DataParallel(torch.compile(model, backend="eager"))))
            assert_equals_cold_load(engine, checkpoint("mixtral", seed), recipe)


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}],
    ids=["dora", "experts"],
)
def test_an_adapted_model_arrives_as_peft_would_merge_it(checkpoint, tmp_path, options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"], **options)
    model = peft.get_peft_model(tiny_model("qwen3_moe"), config)
    generator = torch.Generator().manual_seed(0)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    recipe = Recipe("nvfp4", "nvfp4")
    engine = EmbeddedEngine(checkpoint("qwen3_moe"), recipe)
    base = live_bytes(engine)
    with qrefit.connect(engine) as link:
        link.sync(model)
        with pytest.raises(SyncError, match="Pass the module itself"):
            link.sync(model.state_dict())
    assert "model.layers.1.self_attn.packed_qkv_proj.weight" in differing(base, live_bytes(engine))
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_equals_cold_load(engine, tmp_path, recipe)


@pytest.fixture(scope="module")
def trained_granite(tmp_path_factory):
    """Granite with every weight moved by a few percent, and the folder that transformers saved it in."""
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = parameter * (1 + 0.05 * torch.randn(parameter.shape[-2:], generator=generator)).bfloat16()
    folder = tmp_path_factory.mktemp("granite")
    model.save_pretrained(folder)
    yield model, folder
    for file in folder.glob("*.safetensors"):
        file.unlink()  # pytest keeps its last few temporary folders.


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("linear", "moe"),
    [
        ("fp8", "fp8"),
        ("mxfp8", "mxfp4"),
        (None, "nvfp4"),
        pytest.param("mxfp8", "mxfp8", marks=pytest.mark.sweep),
        pytest.param(None, "mxfp4", marks=pytest.mark.sweep),
    ],
)
def test_granite(trained_granite, linear, moe):
    model, folder = trained_granite
    gc.collect()  # The previous case's engines.
    recipe = Recipe(linear, moe)
    engine = EmbeddedEngine(GRANITE, recipe)
    before, places = live_bytes(engine), addresses(engine)
    with qrefit.connect(engine) as link:
        link.sync(model)
    changed = differing(before, live_bytes(engine))
    assert sum(".experts." in name and name.endswith(".weight") for name in changed) == 24 * 2
    assert addresses(engine) == places
    assert_equals_cold_load(engine, folder, recipe)
