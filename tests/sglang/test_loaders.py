"""Model families through SGLang's real loader, under the guards: each matrix must arrive with its own scales."""

import json
import re
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import qrefit
from qrefit import Recipe
from qrefit.engines.sglang import launch_args
from tests.sglang import in_process

HOPPER, BLACKWELL = (9, 0), (10, 0)
# SGLang's matrices, and the checkpoint's that they may be made of.
FUSED = {
    "qkv_proj": [("q_proj", "k_proj", "v_proj")],
    "gate_up_proj": [("gate_proj", "up_proj")],
    "fused_qkv_a_proj_with_mqa": [("q_a_proj", "kv_a_proj_with_mqa")],
    "in_proj_qkvz": [("in_proj_qkv", "in_proj_z")],
    "w13": [("gate_proj", "up_proj"), ("w1", "w3")],
    "w2": [("down_proj",)],
}
# The fewest quantized modules that each family's two layers must have.
FAMILIES = {"llama": 8, "phi3": 8, "gemma3": 8, "qwen3_moe": 8, "qwen3_5_moe": 12, "glm4_moe": 8, "mixtral": 8}
FAMILIES |= {"deepseek_v3": 12, "glm_moe_dsa": 14, "qwen3_next": 12}
CASES = [(family, "fp8") for family in FAMILIES] + [("llama", "mxfp8"), ("phi3", "mxfp8")]


def from_the_layer(name):
    return re.sub(r".*?layers\.|self_attn\.", "", name).replace("block_sparse_moe", "mlp")


def dequantized(model):
    """Every matrix of codes in the engine, times its block scales."""
    parameters, found = dict(model.named_parameters()), {}
    for name, codes in parameters.items():
        if codes.dtype == torch.float8_e4m3fn:
            scale = parameters.get(f"{name}_scale_inv", parameters.get(f"{name}_scale")).data
            scale = torch.exp2(scale - 127.0) if scale.dtype == torch.uint8 else scale
            rows, cols = (1, 32) if scale.shape[-2] == codes.shape[-2] else (128, 128)
            scale = scale.repeat_interleave(rows, -2).repeat_interleave(cols, -1)
            weight = codes.data.float() * scale[..., : codes.shape[-2], : codes.shape[-1]]
            found[from_the_layer(name)[: -len(".weight")]] = weight.numpy()
    return found


def wrong_matrices(found, folder, format):
    """Those that are not the checkpoint's, rounded to the format."""
    stored = {from_the_layer(name): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        parent, _, leaf = name.rpartition(".")
        leaves = FUSED.get(leaf, [(leaf,)])[0]
        for index, expert in enumerate(stored[name]):
            stored |= {
                f"{parent}.{index}.{n}.weight": t for n, t in zip(leaves, expert.chunk(len(leaves)), strict=True)
            }

    def matrix(parent, leaf):
        leaves = next(each for each in (*FUSED.get(leaf, ()), (leaf,)) if f"{parent}.{each[0]}.weight" in stored)
        weights = [stored[f"{parent}.{each}.weight"] for each in leaves]
        return torch.cat([qrefit.quantize(weight, format).dequantize(torch.float32) for weight in weights])

    def expected(name, weight):
        parent, _, leaf = name.rpartition(".")
        if weight.ndim == 2:
            return matrix(parent, leaf)
        return torch.stack([matrix(f"{parent}.{index}", leaf) for index in range(len(weight))])

    return [name for name, weight in found.items() if not torch.equal(torch.tensor(weight), expected(name, weight))]


def start_and_sync(arguments, capability, folder):
    runner, engine = in_process.load_engine(arguments, capability)
    started, weights = dequantized(runner.model), load_file(folder / "model.safetensors")
    with qrefit.connect(engine) as link, warnings.catch_warnings(action="ignore"):
        link.sync(weights)
        return started, dequantized(runner.model), list(link.verify(weights))


def start(arguments, capability):
    return dequantized(in_process.load_engine(arguments, capability)[0].model)


def start_stock(folder, capability):
    arguments = {"model_path": str(folder), "fp8_gemm_runner_backend": "triton"}
    return dequantized(in_process.load_runner(arguments, capability).model)


@pytest.mark.parametrize(("family", "format"), CASES)
def test_every_matrix_arrives_with_its_scales(family, format, run, checkpoints):
    a, b = checkpoints(family)
    recipe = Recipe(format, format, frozen=["visual"] * (family == "qwen3_5_moe"))
    arguments = launch_args(a, recipe, capability=HOPPER, disable_shared_experts_fusion=True)
    started, synced, unverified = run(start_and_sync, arguments, HOPPER, b)
    assert len(started) >= FAMILIES[family]
    assert wrong_matrices(started, a, format) == wrong_matrices(synced, b, format) == unverified == []
    assert wrong_matrices(synced, a, format) == list(synced)


@pytest.mark.parametrize(("format", "dialect"), [("fp8", "native"), ("mxfp8", "sglang")])
def test_llama_starts_from_a_quantized_checkpoint(format, dialect, run, checkpoints, tmp_path):
    origin, _ = checkpoints("llama")
    qrefit.save(origin, Recipe(format), tmp_path / "saved", dialect=dialect)
    started = run(start, launch_args(tmp_path / "saved", capability=HOPPER), HOPPER)
    assert len(started) == 8
    assert wrong_matrices(started, origin, format) == []


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_stock_sglang_loads_the_scales_of_an_exported_llama(format, run, checkpoints, tmp_path):
    origin, _ = checkpoints("llama")
    qrefit.save(origin, Recipe(format), tmp_path / "saved", dialect="sglang")
    started = run(start_stock, tmp_path / "saved", HOPPER)
    assert len(started) == 8
    assert wrong_matrices(started, origin, format) == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lm_head.weight", "is torch.float8_e4m3fn in the checkpoint"),
        ("model.layers.1.mlp.experts.2.up_proj.weight", "in fp8, but without its `scale`"),
    ],
)
def test_codes_for_a_wide_layer_or_without_their_scale_are_refused(name, cause, run, checkpoints, tmp_path):
    qrefit.save(checkpoints("qwen3_moe")[0], Recipe("fp8", "fp8"), tmp_path / "saved", dialect="native")
    tensors = load_file(file := tmp_path / "saved" / "model.safetensors")
    tensors.pop(f"{name}_scale_inv", None)
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, file, {"format": "pt"})
    with pytest.raises(qrefit.RecipeError, match=f"{name} {cause}"):
        run(start, launch_args(tmp_path / "saved", capability=HOPPER), HOPPER)


def global_scale(arguments):
    torch.use_deterministic_algorithms(True)  # Uninitialized memory is then NaN.
    return in_process.load_engine(arguments, BLACKWELL)[0].model.model.layers[0].self_attn.qkv_proj.alpha.item()


def test_a_fused_checkpoint_leaves_no_nvfp4_scale_to_chance(run, checkpoints):
    origin, _ = checkpoints("phi3")
    weight = load_file(origin / "model.safetensors")["model.layers.0.self_attn.qkv_proj.weight"]
    arguments = launch_args(origin, Recipe("nvfp4"), capability=BLACKWELL, fp4_gemm_runner_backend="flashinfer_cutlass")
    assert run(global_scale, arguments) == pytest.approx(weight.abs().max().item() / (448 * 6))


def test_codes_for_a_layer_that_sglang_builds_wide_are_refused(run, checkpoints):
    """Whatever made it so: here the engine's ignore list has one more name than the manifest's."""
    arguments = launch_args(checkpoints("llama")[0], Recipe("fp8", frozen=["o_proj"]), capability=HOPPER)
    overrides = json.loads(arguments["json_model_override_args"])
    overrides["quantization_config"]["ignored_layers"].append("layers.1.self_attn.o_proj")
    with pytest.raises(qrefit.RecipeError, match=r"layers\.1\.self_attn\.o_proj\.weight is fp8 .* as bfloat16"):
        run(start, arguments | {"json_model_override_args": json.dumps(overrides)}, HOPPER)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ignored_layers": ["lm_head"]}, r"layers\.0\.mlp\.down_proj\.weight is bfloat16 .* float8_e4m3fn"),
        ({"weight_block_size": [1, 32]}, r"rejects model\.layers\.0\.mlp\.gate_proj\.weight in fp8"),
    ],
)
def test_a_layer_that_sglang_builds_in_another_format_is_refused(change, cause, run, checkpoints):
    recipe = Recipe("fp8", ignore=["down_proj"])
    arguments = launch_args(checkpoints("llama")[0], recipe, capability=HOPPER, load_format="dummy")
    overrides = json.loads(arguments["json_model_override_args"])
    overrides["quantization_config"] |= change
    arguments |= {"json_model_override_args": json.dumps(overrides), "fp8_gemm_runner_backend": "triton"}
    with pytest.raises(qrefit.RecipeError, match=cause):
        run(start, arguments, HOPPER)


def start_without_aliases(arguments):
    with mock.patch("qrefit.engines.sglang._plugin.internals.renames_block_scales", return_value=False):
        start(arguments, HOPPER)


def test_a_scale_that_sglangs_loader_drops_is_refused(run, checkpoints):
    arguments = launch_args(checkpoints("llama")[0], Recipe("fp8"), capability=HOPPER)
    with pytest.raises(qrefit.RecipeError, match=r"drops model\.layers\.0\.mlp\.down_proj\.weight_scale_inv "):
        run(start_without_aliases, arguments)
