"""A saved checkpoint loses nothing of its source, and comes from one source though that changes."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import qrefit
from qrefit import QrefitError, Recipe
from qrefit._cli import app
from qrefit._sender.collector import Collector
from tests import http_engine, refit
from tests.export.test_export import as_bytes
from tests.tiny_models import tiny_model
from tests.trainers import tokens

FP8 = Recipe("fp8", "fp8")
SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
SIZES |= {"num_key_value_heads": 4, "moe_intermediate_size": 128, "n_routed_experts": 4, "num_experts_per_tok": 2}
DRAFT = {
    "model.layers.2.eh_proj.weight": torch.ones(256, 512).bfloat16(),
    "model.layers.2.enorm.weight": torch.ones(256),
}


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})


def saved(model, folder, recipe=FP8, **options):
    qrefit.save(model, recipe, folder, **options)
    return load_file(folder / "model.safetensors"), transformers.AutoConfig.from_pretrained(folder)


@pytest.fixture
def glm(tmp_path):
    config = transformers.Glm4MoeConfig(**SIZES, num_hidden_layers=2, num_nextn_predict_layers=1)
    transformers.Glm4MoeForCausalLM(config).bfloat16().save_pretrained(tmp_path / "glm")
    add_tensors(tmp_path / "glm", DRAFT)
    return tmp_path / "glm"


def test_a_draft_layer_that_transformers_dropped_is_carried_over(glm, tmp_path):
    tensors, config = saved(transformers.AutoModelForCausalLM.from_pretrained(glm), tmp_path / "saved")
    assert as_bytes(tensors.items()) == as_bytes(saved(glm, tmp_path / "direct")[0].items())
    assert DRAFT.keys() <= tensors.keys() and config.num_nextn_predict_layers == 1
    assert "model.layers.2.eh_proj" in config.quantization_config["ignored_layers"]


@pytest.mark.parametrize("change", ["deleted", "shallower", "resized"])
def test_a_draft_layer_that_is_gone_or_no_longer_fits_leaves_the_configuration(glm, tmp_path, change):
    options = {"num_hidden_layers": 1} if change == "shallower" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(glm, **options)
    if change == "deleted":
        (glm / "model.safetensors").unlink()
    elif change == "resized":
        model.resize_token_embeddings(384, mean_resizing=False)
    with pytest.warns(UserWarning, match="draft layers"):
        tensors, config = saved(model, tmp_path / "saved")
    assert config.num_nextn_predict_layers == 0
    assert not any(f"layers.{config.num_hidden_layers}." in name for name in tensors)


def test_float32_tensors_among_bf16_ones_keep_their_values(tmp_path):
    sizes = {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 8, "n_groups": 2}
    model = transformers.NemotronHForCausalLM(transformers.NemotronHConfig(**SIZES, **sizes)).bfloat16()
    wide = model.get_submodule("model.layers.0.mixer").D
    wide.data = torch.linspace(1, 2, 8) + 2**-12
    model.save_pretrained(tmp_path / "source")
    stored = load_file(tmp_path / "source/model.safetensors")
    for pairs in (
        saved(tmp_path / "source", tmp_path / "of folder")[0].items(),
        saved(model, tmp_path / "of model")[0].items(),
        qrefit.export(tmp_path / "source", FP8),
        qrefit.export(stored, FP8),
    ):
        assert next(tensor for name, tensor in pairs if name.endswith(".D")).tolist() == wide.tolist()


def test_activation_scales_that_transformers_dropped_stay_until_the_model_has_its_own(tmp_path):
    def scales(model):
        tensors, _ = saved(model, tmp_path / "saved", recipe, dialect="modelopt")
        return {name: float(tensor) for name, tensor in tensors.items() if name.endswith("input_scale")}

    recipe, model = Recipe("nvfp4", "nvfp4"), tiny_model("qwen3_moe")
    qrefit.calibrate(model, recipe, [tokens()])
    model.save_pretrained(tmp_path / "source")
    stored, loaded = scales(model), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    assert max(stored.values()) < 1 and scales(tmp_path / "source") == stored and scales(loaded) == stored
    qrefit.enable_qat(loaded, recipe)
    assert scales(loaded) == stored
    loaded.model.layers[0].input_layernorm.weight.data *= 64
    qrefit.calibrate(loaded, recipe, [tokens()])
    name = "model.layers.0.self_attn.q_proj.input_scale"
    assert scales(loaded)[name] == 64 * stored[name]


@pytest.fixture
def latest(tmp_path):
    """A link to the first of two checkpoints, each in several files."""
    for seed in (1, 2):
        tiny_model("qwen3_moe", seed).save_pretrained(tmp_path / str(seed), max_shard_size="1MB")
    (tmp_path / "latest").symlink_to(tmp_path / "1")
    return tmp_path / "latest"


def move_link(latest):
    latest.unlink()
    latest.symlink_to(latest.with_name("2"))


def swap_folder(latest):
    latest.with_name("1").rename(latest.with_name("old"))
    latest.with_name("2").rename(latest.with_name("1"))


def overwrite_files(latest):
    for file in latest.with_name("2").glob("*.safetensors"):
        shutil.copyfile(file, latest / file.name)


def overwrite_what_was_read(latest):
    file = json.loads((latest / "model.safetensors.index.json").read_text())["weight_map"]["lm_head.weight"]
    shutil.copyfile(latest.with_name("2") / file, latest / file)


def truncate_files(latest):
    for file in latest.glob("*.safetensors"):
        file.write_bytes(b"")


def in_mid_read(monkeypatch, action):
    take = Collector._take_any

    def interrupted(collector, name, *args, **kwargs):
        if name == "model.layers.1.input_layernorm.weight":
            action()
        return take(collector, name, *args, **kwargs)

    monkeypatch.setattr(Collector, "_take_any", interrupted)


@pytest.mark.parametrize("change", [move_link, swap_folder, overwrite_files, overwrite_what_was_read, truncate_files])
def test_a_push_sends_one_checkpoint_or_none(latest, monkeypatch, change):
    engine = refit.engine()
    refit.cold(0), refit.cold(1)
    in_mid_read(monkeypatch, lambda: change(latest))
    with http_engine.serving(engine) as server:
        result = CliRunner().invoke(app, ["push", str(latest), server.url])
    if change is move_link:
        assert result.exit_code == 0 and refit.serves(engine, 1)
    else:
        assert "changed while" in " ".join(result.output.split()) and refit.serves(engine, 0)


def test_a_save_has_the_weights_and_the_tokenizer_of_one_checkpoint_or_is_refused(latest, monkeypatch, tmp_path):
    for seed in "12":
        (tmp_path / seed / "tokenizer.json").write_text(seed)
    expected = as_bytes(qrefit.export(tmp_path / "1", FP8))
    with monkeypatch.context() as patch:
        in_mid_read(patch, lambda: move_link(latest))
        assert as_bytes(saved(latest, tmp_path / "saved")[0].items()) == expected
    assert (tmp_path / "saved/tokenizer.json").read_text() == "1"
    in_mid_read(monkeypatch, lambda: (latest / "tokenizer.json").write_text("another"))
    with pytest.raises(QrefitError, match=r"tokenizer\.json changed while"):
        qrefit.save(latest, FP8, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
