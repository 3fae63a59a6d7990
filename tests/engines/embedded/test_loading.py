"""Checkpoints that are quantized already, and input that the engine refuses."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import qrefit
from qrefit import EmbeddedEngine, QrefitError, Recipe, RecipeError
from qrefit._dialects import SGLangDialect
from tests.live import differing, live_bytes
from tests.tiny_models import FAMILIES, tiny_model


def edit(folder, change):
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


@pytest.mark.parametrize(
    ("family", "recipe", "dialect"),
    [
        *((family, Recipe("mxfp8", "mxfp4"), "compressed-tensors") for family in FAMILIES),
        ("granitemoe", Recipe("mxfp8", None), "native"),
        ("qwen3_moe", Recipe("fp8", "fp8", ["o_proj"]), "native"),
        ("qwen3_moe", Recipe("nvfp4", "nvfp4"), "modelopt"),
        ("qwen3_moe", Recipe("nvfp4", "nvfp4", activations=False), "modelopt"),
        ("qwen3_moe", Recipe(None, "mxfp4"), "sglang"),
        ("qwen3_moe", Recipe("fp8", "mxfp4"), "sglang"),
        ("qwen3_moe", Recipe("mxfp8", "mxfp8"), SGLangDialect(mxfp8_as_fp8=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_saved_checkpoint_loads_to_the_same_bytes(checkpoint, tmp_path, family, recipe, dialect):
    qrefit.save(tiny_model(family), recipe, tmp_path / "saved", dialect=dialect)
    engine = EmbeddedEngine(tmp_path / "saved", recipe)
    assert differing(live_bytes(engine), live_bytes(EmbeddedEngine(checkpoint(family), recipe))) == []
    with qrefit.connect(engine) as link:
        link.sync(tiny_model(family, seed=1))
    assert differing(live_bytes(engine), live_bytes(EmbeddedEngine(checkpoint(family, seed=1), recipe))) == []


def test_compressed_tensors_scales_divide_and_experts_share_the_largest_input_scale(checkpoint, tmp_path):
    recipe = Recipe(None, "nvfp4")
    qrefit.save(tiny_model("qwen3_moe"), recipe, tmp_path / "saved")
    edit(tmp_path / "saved", lambda t: t["model.layers.0.mlp.experts.2.up_proj.input_global_scale"].fill_(2.0**-12))
    saved, direct = EmbeddedEngine(tmp_path / "saved", recipe), EmbeddedEngine(checkpoint("qwen3_moe"), recipe)
    method = "model.layers.0.mlp.experts.packed_gate_up_proj.method"
    scales = (engine.live_tensors()[f"{method}.global_scale"] for engine in (saved, direct))
    torch.testing.assert_close(*scales, rtol=2**-22, atol=0)
    assert saved.live_tensors()[f"{method}.input_scale"] == 2**12
    assert (saved.logprobs([[3, 4, 5, 6]]) - direct.logprobs([[3, 4, 5, 6]])).abs().max() > 0.05


@pytest.mark.parametrize(
    "recipe", [None, Recipe("mxfp4"), Recipe("fp8"), Recipe("mxfp8"), Recipe("nvfp4", ignore=["mlp"])]
)
def test_a_checkpoint_of_another_recipe_is_refused(tmp_path, recipe):
    qrefit.save(tiny_model("llama"), Recipe("mxfp8", ignore=["mlp"]), tmp_path / "saved")
    with pytest.raises(RecipeError, match=r"quantized already.*model\.layers\.0.*says mxfp8"):
        EmbeddedEngine(tmp_path / "saved", recipe)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_missing_tensor_is_named(checkpoint, tmp_path, quantized):
    folder = tmp_path / "saved"
    qrefit.save(tiny_model("llama"), Recipe("fp8"), folder) if quantized else shutil.copytree(
        checkpoint("llama"), folder
    )
    edit(folder, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(QrefitError, match=r"model\.norm\.weight") as raised:
        EmbeddedEngine(folder, Recipe("fp8"))
    assert "frozen" not in str(raised.value)  # That helps only a sync.


def test_another_kind_of_quantization_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "awq")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(RecipeError, match="none of qrefit's formats"):
        EmbeddedEngine(folder, None)


def test_generation_settings_come_from_the_checkpoint(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "copy")
    (folder / "generation_config.json").write_bytes(b'\xef\xbb\xbf{"max_new_tokens": 2}\r\n')
    assert EmbeddedEngine(folder, None).generate([[3]]).shape == (1, 3)


def test_a_recipe_that_covers_nothing_is_reported(checkpoint):
    with pytest.warns(UserWarning, match="quantizes no layer"):
        EmbeddedEngine(checkpoint("llama"), Recipe(moe="mxfp4"))


def test_bad_arguments_are_named(checkpoint):
    with pytest.raises(RecipeError, match="The recipe is a str"):
        EmbeddedEngine(checkpoint("llama"), "fp8")
    for device in ("gpu", "cuda:99", "meta"):
        with pytest.raises(QrefitError, match=f"cannot use the device '{device}'"):
            EmbeddedEngine(checkpoint("llama"), None, device=device)
    engine = EmbeddedEngine(checkpoint("llama"), Recipe("mxfp8"))
    for ids in ("Hello", [1, 2], [[1], [1, 2]], [[]], [[0.5]], None):
        with pytest.raises(QrefitError, match=r"input_ids must be integers of shape \[batch, length\]"):
            engine.logprobs(ids)
    for token in (-100, 256):
        with pytest.raises(QrefitError, match=f"holds {token}, and the model's tokens are 0 to 255"):
            engine.generate([[1, token]])
    with pytest.raises(QrefitError, match="attention_mask must have the shape"):
        engine.logprobs([[1, 2]], [[1]])
    with pytest.raises(QrefitError, match="max_tokens"):
        engine.generate([[1, 2]], max_tokens=3)
    assert engine.logprobs([[1]]).shape == (1, 0)
