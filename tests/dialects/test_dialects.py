import json

import pytest
import torch

from qrefit import Recipe, RecipeError
from qrefit._dialects import SGLangDialect, get_dialect, members, read_config
from qrefit._manifest import Manifest
from tests.tiny_models import tiny_config

E4M3, U8, F32 = torch.float8_e4m3fn, torch.uint8, torch.float32
FP8 = {"weight": (E4M3, 256, 256), "weight_scale_inv": (F32, 2, 2)}
MODELOPT = {"weight": (U8, 256, 128), "weight_scale": (E4M3, 256, 16), "weight_scale_2": (F32,), "input_scale": (F32,)}
SPELLINGS = [
    *((dialect, "fp8", FP8) for dialect in ("compressed-tensors", "native", "modelopt", "sglang")),
    ("native", "mxfp8", {"weight": (E4M3, 256, 256), "weight_scale_inv": (U8, 256, 8)}),
    ("sglang", "mxfp8", {"weight": (E4M3, 256, 256), "weight_scale_inv": (U8, 256, 8)}),
    (SGLangDialect(mxfp8_as_fp8=True), "mxfp8", {"weight": (E4M3, 256, 256), "weight_scale_inv": (F32, 256, 8)}),
    ("compressed-tensors", "mxfp8", {"weight": (E4M3, 256, 256), "weight_scale": (U8, 256, 8)}),
    ("compressed-tensors", "mxfp4", {"weight_packed": (U8, 256, 128), "weight_scale": (U8, 256, 8)}),
    ("sglang", "mxfp4", {"weight": (U8, 256, 128), "weight_scale": (U8, 256, 8)}),
    ("modelopt", "nvfp4", MODELOPT),
    ("sglang", "nvfp4", MODELOPT),
    (
        "compressed-tensors",
        "nvfp4",
        {
            "weight_packed": (U8, 256, 128),
            "weight_scale": (E4M3, 256, 16),
            "weight_global_scale": (F32, 1),
            "input_global_scale": (F32, 1),
        },
    ),
]


@pytest.fixture(scope="module")
def manifest():
    return Manifest.resolve(tiny_config("qwen3_moe"), Recipe())


def blank(manifest, recipe, role="expert"):
    entry = next(entry for entry in manifest.with_recipe(recipe).entries if entry.role == role)
    return entry, entry.views(torch.zeros(entry.nbytes(1), dtype=U8), 0, 1)


@pytest.mark.parametrize(("dialect", "format", "expected"), SPELLINGS)
def test_an_experts_tensors(manifest, dialect, format, expected):
    stacks = get_dialect(dialect).spell(*blank(manifest, Recipe(moe=format)))
    assert {name: (tensor.dtype, *tensor.shape) for name, tensor in members(stacks, first=3)} == {
        f"model.layers.0.mlp.experts.3.gate_proj.{leaf}": kind for leaf, kind in expected.items()
    }


def test_sglang_wants_dense_mxfp4_packed(manifest):
    stacks = get_dialect("sglang").spell(*blank(manifest, Recipe("mxfp4"), "linear"))
    assert "model.layers.0.self_attn.o_proj.weight_packed" in stacks


def test_every_e8m0_byte_becomes_its_float(manifest):
    entry, parts = blank(manifest, Recipe(moe="mxfp8"))
    _, scale = SGLangDialect(True).spell(entry, parts | {"scale": torch.arange(255, dtype=U8)}).values()
    assert scale.tolist() == [2.0 ** (byte - 127) for byte in range(255)]


@pytest.mark.parametrize("name", ["compressed-tensors", "modelopt"])
def test_weight_only_nvfp4_has_no_input_scales(manifest, name):
    recipe, dialect = Recipe(moe="nvfp4", activations=False), get_dialect(name)
    assert not any("input" in tensor for tensor in dialect.spell(*blank(manifest, recipe)))
    assert read_config(dialect.quantization_config(manifest.with_recipe(recipe))).activations is False


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", ["qwen3_5_moe", "granitemoe"])
def test_a_configuration_reads_back_as_the_same_layers(family):
    model = Manifest.resolve(tiny_config(family), Recipe())
    cases = [(dialect, linear, format) for dialect, format, _ in SPELLINGS for linear in (None, format)]
    cases += [("compressed-tensors", "mxfp8", "mxfp4"), ("compressed-tensors", "nvfp4", None)]
    for dialect, linear, moe in cases:
        manifest = model.with_recipe(Recipe(linear, moe, ["layers.1"]))
        config = json.loads(json.dumps(get_dialect(dialect).quantization_config(manifest)))
        assert [e.format for e in model.with_recipe(read_config(config)).entries] == [
            e.format for e in manifest.entries
        ]


def test_nothing_quantized_needs_no_configuration(manifest):
    assert get_dialect("Compressed_Tensors").quantization_config(manifest) is None


@pytest.mark.parametrize(
    ("dialect", "linear", "moe", "message"),
    [
        ("native", None, "nvfp4", "cannot express nvfp4"),
        ("modelopt", "mxfp4", None, "cannot express mxfp4"),
        ("native", "fp8", "mxfp8", "give both one format"),
        ("compressed-tensors", "fp8", "nvfp4", "always written natively"),
        ("compressed-tensors", "fp8", "mxfp4", "Use the sglang dialect"),
        ("sglang", "mxfp8", "mxfp4", "vLLM.*BF16"),
        ("gguf", None, None, "no dialect 'gguf'"),
    ],
)
def test_what_a_dialect_cannot_express_is_refused(manifest, dialect, linear, moe, message):
    with pytest.raises(RecipeError, match=message):
        get_dialect(dialect).check(manifest.with_recipe(Recipe(linear, moe)))


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("FP8_BLOCK", Recipe("fp8", "fp8")),
        ("MXFP8", Recipe("mxfp8", "mxfp8")),
        ("MXFP4A16", Recipe("mxfp4", "mxfp4", activations=False)),
        ("NVFP4", Recipe("nvfp4", "nvfp4")),
        ("W4A16", None),
        ("W8A8", None),
        ("FP8_DYNAMIC", None),
    ],
)
def test_the_presets_of_compressed_tensors(preset, expected):
    library = pytest.importorskip("compressed_tensors.quantization")
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]})
    assert read_config(config.model_dump(mode="json")) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, None),
        ({"quant_method": "awq", "bits": 4}, None),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, None),
        ({"quant_method": "mxfp4"}, None),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, None),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
            Recipe("fp8", "fp8", scale_rule="round_up"),
        ),
        ({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["a*"]}}, Recipe("nvfp4", "nvfp4", ["a*"])),
    ],
)
def test_configurations_of_other_tools(config, expected):
    assert read_config(config) == expected
