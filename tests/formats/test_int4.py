"""INT4 against the compressed-tensors library, and its two sizes of groups in a recipe."""

import pytest
import torch

import qrefit
from qrefit import Recipe, RecipeError
from qrefit._dialects import read_config
from qrefit._manifest import Manifest
from tests.kernels.inputs import weights
from tests.live import differing, live_bytes
from tests.tiny_models import tiny_model
from tests.trainers import logprobs, tokens


@pytest.mark.parametrize(("name", "size"), [("int4", 32), ("int4_g128", 128)])
def test_codes_are_those_of_compressed_tensors(name, size):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationArgs, quantize

    weight = weights(24, 256)
    ours = qrefit.quantize(weight, name)
    assert torch.equal(
        ours.scale, (weight.float().unflatten(1, (-1, size)).abs().amax(2) / 7).clamp(2**-100).bfloat16()
    )
    codes = quantize(
        weight.float(), ours.scale.float(), None, QuantizationArgs(num_bits=4, group_size=size), torch.int8
    )
    assert codes.abs().max() == 7 and torch.equal(library.pack_to_int32(codes, 4), ours.data.view(torch.int32))


def test_weights_that_were_int4_before_keep_their_values():
    """A trainer starts from a dequantized checkpoint."""
    once = qrefit.fake_quantize(torch.randn(64, 256, generator=torch.Generator().manual_seed(0)), "int4")
    assert torch.equal(qrefit.fake_quantize(once, "int4"), once)


def test_a_recipe_has_one_size_of_groups(tmp_path):
    wide = Recipe(moe="int4", group_size=128)
    assert Recipe(moe="INT4_g128") == wide != Recipe(moe="int4") == Recipe(moe="int4", group_size=32)
    assert "group_size" not in Recipe(moe="int4")._to_dict()
    (tmp_path / "recipe.yaml").write_text("moe: int4\r\n\r\nGroup-Size: 128\r\n", encoding="utf-8-sig")
    assert Recipe.load(tmp_path / "recipe.yaml") == wide
    for settings, cause in [
        ({"moe": "int4", "group_size": 64}, "Write 32 or 128"),
        ({"moe": "int4", "group_size": "128"}, "Write 32 or 128"),
        ({"moe": "mxfp4", "group_size": 32}, "No format of this recipe has groups"),
        ({"linear": "int4", "moe": "int4_g128"}, "one size of groups"),
        ({"moe": "int4_g128", "group_size": 32}, "one size of groups"),
    ]:
        with pytest.raises(RecipeError, match=cause):
            Recipe(**settings)


@pytest.mark.parametrize("size", [32, 128])
def test_sync_qat_check_and_export_agree(tmp_path, size):
    recipe, model = Recipe("int4", "int4", group_size=size), tiny_model("qwen3_moe", 1)
    tiny_model("qwen3_moe", 0).save_pretrained(tmp_path / "start")
    engine = qrefit.EmbeddedEngine(tmp_path / "start", recipe, device="cpu")
    with qrefit.connect(engine, recipe, delta=True) as link:
        qrefit.enable_qat(model, link.recipe)
        link.sync(model)
        assert link.verify(model) == [] and link.check(model).k3 < 1e-3
    assert torch.equal(engine.logprobs(tokens()), logprobs(model, tokens()))
    qrefit.save(model, recipe, tmp_path / "saved")
    saved = qrefit.EmbeddedEngine(tmp_path / "saved", recipe, device="cpu")
    assert differing(live_bytes(saved), live_bytes(engine)) == []
    manifest = Manifest.resolve(tmp_path / "saved", recipe)
    assert {entry.format for entry in manifest.entries} == {None, "int4" if size == 32 else "int4_g128"}
    assert manifest.with_recipe(read_config(manifest.config["quantization_config"])).digest == manifest.digest
