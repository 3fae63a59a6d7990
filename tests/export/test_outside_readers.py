"""Other projects' code reads what `save` wrote, and must get the values that qrefit means."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qrefit
from qrefit import Recipe
from tests.tiny_models import tiny_model

pytest.importorskip("compressed_tensors", minversion="0.21")  # Engines pin releases that cannot read all formats.
convert = pytest.importorskip("compressed_tensors.entrypoints.convert")

FUSED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]


@pytest.fixture(autouse=True)
def without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def expected_weights(folder, linear, moe):
    """A BF16 checkpoint's tensors after `fake_quantize`, with fused matrices quantized as one for NVFP4."""
    weights = load_file(folder / "model.safetensors")
    expected = dict(weights)
    for name in weights:
        format, leaf = moe if ".experts." in name else linear, name.split(".")[-2]
        if format and leaf.endswith("_proj"):
            leaves = next((group for group in FUSED if leaf in group and format == "nvfp4"), (leaf,))
            fused = qrefit.fake_quantize(torch.cat([weights[name.replace(leaf, other)] for other in leaves]), format)
            expected[name] = fused.chunk(len(leaves))[leaves.index(leaf)]
    return expected


def assert_same(found, expected, formats):
    # The library divides by NVFP4's global scale, and rounds the scale to BF16 on the way. One step of E4M3 is 6%.
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, atol=0, rtol=2**-7 if "nvfp4" in formats else 0, msg=name)


@pytest.mark.parametrize(
    "formats",
    [("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"), (None, "mxfp4"), ("mxfp8", "mxfp4")],
    ids=str,
)
def test_compressed_tensors_dequantizes_a_mixture_of_experts(formats, tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "source")
    qrefit.save(tmp_path / "source", Recipe(*formats), tmp_path / "saved")
    reader = convert.CompressedTensorsDequantizer(tmp_path / "saved")
    found = reader.process(load_file(tmp_path / "saved/model.safetensors"))
    assert_same(found, expected_weights(tmp_path / "source", *formats), formats)


def test_compressed_tensors_converts_the_modelopt_dialect_into_its_own():
    model, recipe = tiny_model("qwen3_moe"), Recipe("nvfp4", "nvfp4")
    reader = convert.ModelOptNvfp4Converter(targets=["re:.*_proj$"])
    found = reader.process(dict(qrefit.export(model, recipe, dialect="modelopt")))
    expected = dict(qrefit.export(model, recipe))
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name].float().flatten(), expected[name].float().flatten()) for name in expected)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4", "int4", "int4_g128"])
def test_transformers_loads_the_compressed_tensors_dialect(format, tmp_path):
    tiny_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "source")
    qrefit.save(tmp_path / "source", Recipe(format), tmp_path / "saved")
    options = transformers.CompressedTensorsConfig(run_compressed=False)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", quantization_config=options, output_loading_info=True
    )
    # Once it has expanded the weights, compressed-tensors 0.21 has no place for activation scales.
    assert all(name.endswith(".input_global_scale") for name in report.pop("unexpected_keys"))
    assert not any(report.values())
    assert_same(model.state_dict(), expected_weights(tmp_path / "source", format, None), [format])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_transformers_loads_block_fp8(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path / "source")
    qrefit.save(tmp_path / "source", Recipe("fp8", "fp8"), tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    options = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", quantization_config=options)
    expected = type(model).from_pretrained(
        None, config=tiny_model(family).config, state_dict=expected_weights(tmp_path / "source", "fp8", "fp8")
    )
    assert_same(model.state_dict(), expected.state_dict(), ["fp8"])
