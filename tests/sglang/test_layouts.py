"""A, B, A through SGLang's real model, loader and post-processing, against cold loads by stock SGLang."""

import gc
import json
import re
import warnings
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

import qrefit
from qrefit import Recipe
from qrefit._dialects import SGLangDialect
from qrefit._receiver.census import dotted, take_census
from qrefit._selftest.judge import SCRATCH
from qrefit._weights import Checkpoint
from qrefit.engines.sglang import launch_args
from tests.sglang import in_process
from tests.sglang.harness import OLD

HOPPER, BLACKWELL = (9, 0), (10, 0)
TRTLLM, CUTLASS = "flashinfer_trtllm", "flashinfer_cutlass"
FP8, MXFP8, NVFP4 = Recipe("fp8", "fp8"), Recipe("mxfp8", "mxfp8"), Recipe("nvfp4", "nvfp4")
UE8M0 = Recipe("fp8", "fp8", scale_rule="round_up")
HYBRID = {"ignore": [r"re:.*linear_attn\.in_proj_[ab]$"], "frozen": ["visual"]}


class Case(NamedTuple):
    family: str
    recipe: Recipe
    capability: tuple | None
    shows: str  # A pattern for `name dtype` of a live tensor, which proves that the intended layout was built.
    linear: str = "auto"
    moe: str = "auto"


BOTH = {
    "fp8-hopper": Case("qwen3_moe", FP8, HOPPER, "w13_weight_scale_inv float32"),
    "fp8-triton": Case("qwen3_moe", FP8, HOPPER, "w13_weight_scale_inv float32", "triton", "triton"),
    "fp8-deepgemm": Case("qwen3_moe", UE8M0, BLACKWELL, "qkv_proj.weight_scale_inv int32"),
    "fp8-trtllm": Case("qwen3_moe", FP8, BLACKWELL, "w13_weight_scale_inv float32", TRTLLM, TRTLLM),
    "mxfp8-hopper": Case("qwen3_moe", MXFP8, HOPPER, "w13_weight_scale_inv float32"),
    "mxfp8-trtllm": Case("qwen3_moe", MXFP8, BLACKWELL, "w13_weight_scale_inv uint8", TRTLLM, TRTLLM),
    "mxfp8-cutlass": Case(
        "qwen3_moe", MXFP8, BLACKWELL, "weight_scale_inv_swizzled uint8", CUTLASS, TRTLLM if OLD else "cutlass"
    ),
    "nvfp4-cutlass": Case("qwen3_moe", NVFP4, BLACKWELL, "w13_blockscale_swizzled float8", moe=CUTLASS),
    "nvfp4-trtllm": Case("qwen3_moe", Recipe(moe="nvfp4"), BLACKWELL, "g1_scale_c", moe=TRTLLM),
    "int4-marlin": Case("qwen3_moe", Recipe("int4", "int4"), HOPPER, "w13_weight_packed int32"),
    "deepseek-int4": Case("deepseek_v3", Recipe(moe="int4", group_size=128), HOPPER, "w2_weight_scale bfloat16"),
    "qwen3.5-bf16": Case("qwen3_5_moe", Recipe(frozen=["visual"]), None, "w13_weight bfloat16"),
    "qwen3.5-fp8": Case("qwen3_5_moe", Recipe("fp8", "fp8", **HYBRID), HOPPER, "in_proj_qkvz.weight float8"),
    "qwen3.5-mxfp8": Case("qwen3_5_moe", Recipe("mxfp8", "mxfp8", **HYBRID), BLACKWELL, "in_proj_ba.weight bfloat16"),
    "qwen3.5-nvfp4": Case("qwen3_5_moe", Recipe(moe="nvfp4", **HYBRID), BLACKWELL, "w13_weight uint8", moe=CUTLASS),
    "deepseek-bf16": Case("deepseek_v3", Recipe(), None, "w_kc bfloat16"),
    "deepseek-fp8": Case("deepseek_v3", UE8M0, BLACKWELL, "w_kc bfloat16"),
    "deepseek-nvfp4": Case("deepseek_v3", Recipe(moe="nvfp4"), BLACKWELL, "w13_weight uint8", moe=TRTLLM),
    "granite-bf16": Case("granite_moe", Recipe(), None, "w13_weight bfloat16"),
    "granite-fp8": Case("granite_moe", FP8, HOPPER, "w13_weight float8"),
}
NEW = {
    "gpt-oss": Case("gpt_oss", Recipe(moe="mxfp4"), HOPPER, "w13_weight int32"),
    "qwen3-vl-fp8": Case("qwen3_vl_moe", Recipe("fp8", "fp8", frozen=["visual"]), HOPPER, "w13_weight float8"),
    "fp8-mxfp4-marlin": Case("deepseek_v3", Recipe("fp8", "mxfp4"), HOPPER, "w13_weight int32"),
    "fp8-mxfp4-deepgemm": Case(
        "qwen3_moe", Recipe("fp8", "mxfp4", scale_rule="round_up"), BLACKWELL, "w13_weight int8"
    ),
    "nvfp4-marlin": Case("qwen3_moe", Recipe(moe="nvfp4"), HOPPER, "w13_weight int32", moe="marlin"),
    "int4-triton": Case("qwen3_moe", Recipe(moe="int4"), BLACKWELL, "w13_weight_packed uint8"),
    "mxfp8-deepgemm": Case("qwen3_moe", MXFP8, BLACKWELL, "weight_scale_inv_deepgemm int32"),
    "mxfp4-deepgemm": Case("qwen3_moe", Recipe(moe="mxfp4"), BLACKWELL, "w13_weight_scale int32"),
    "qwen3.5-mxfp4": Case("qwen3_5_moe", Recipe(moe="mxfp4", **HYBRID), BLACKWELL, "w13_weight_scale int32"),
    "deepseek-mxfp8": Case("deepseek_v3", MXFP8, BLACKWELL, "self_attn.w_scale float32"),
    "granite-nvfp4": Case("granite_moe", Recipe(moe="nvfp4"), BLACKWELL, "w13_weight uint8", moe=CUTLASS),
}
CASES = BOTH if OLD else BOTH | NEW


def live(model):
    tensors = take_census(dict(model.named_modules())).tensors
    return {dotted(path): tensor for path, tensor in tensors.items() if not SCRATCH.search(dotted(path))}


def contents(model):
    """Triton's INT4 experts keep `g_idx` tensors that nothing writes or reads."""
    kept = {name: tensor for name, tensor in live(model).items() if "g_idx" not in name}
    return {name: (str(t.dtype).removeprefix("torch."), t.shape, t.stride(), as_bytes(t)) for name, t in kept.items()}


def as_bytes(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).flatten().view(torch.uint8).numpy().tobytes()


def cold_load(arguments, capability):
    return contents(in_process.load_runner(arguments, capability).model)


def refit(arguments, capability, folders):
    """The contents after the start and after each sync, the tensors that ever moved, and what `verify` finds last."""
    runner, engine = in_process.load_engine(arguments, capability)
    addresses = {name: tensor.data_ptr() for name, tensor in live(runner.model).items()}
    states, moved = [contents(runner.model)], set()
    with qrefit.connect(engine) as link, warnings.catch_warnings():
        if capability == HOPPER:  # Its short cuts are what the benchmarks count on.
            warnings.filterwarnings("error", ".*slower (code|post-processing)")
        for folder in folders:
            link.sync(Checkpoint(folder))
            states.append(contents(runner.model))
            moved |= {name for name, tensor in live(runner.model).items() if tensor.data_ptr() != addresses.get(name)}
        unverified = [list(link.verify(Checkpoint(folder))) for folder in folders]
    return states, moved, unverified


def differing(state, reference):
    return sorted(name for name in state | reference if state.get(name) != reference.get(name))


def engine_arguments(folder, case):
    backends = {"fp8_gemm_runner_backend": case.linear, "moe_runner_backend": case.moe}
    backends |= {"attention_backend": "triton"} if case.family == "gpt_oss" else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ignore` has a pattern")
        return launch_args(folder, case.recipe, capability=case.capability, **backends)


def stock(arguments, folder):
    """The same back ends on another checkpoint, with no trace of qrefit."""
    ours = ("json_model_override_args", "custom_weight_loader")
    return {key: value for key, value in arguments.items() if key not in ours} | {"model_path": str(folder)}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_refits_equal_cold_loads(case, run, checkpoints, tmp_path):
    a, b = checkpoints(case.family)
    arguments = engine_arguments(a, case)
    dialect = SGLangDialect(json.loads(arguments["json_model_override_args"])["qrefit"]["mxfp8_as_fp8"])
    cold = {}
    for folder in (a, b):
        qrefit.save(str(folder), case.recipe, tmp_path / folder.name, dialect=dialect)
        cold[folder] = run(cold_load, stock(arguments, tmp_path / folder.name), case.capability)
    assert any(re.search(case.shows, f"{name} {dtype}") for name, (dtype, *_) in cold[a].items())
    assert any("experts" in name for name in differing(cold[a], cold[b]))

    states, moved, (against_b, against_a) = run(refit, arguments, case.capability, [b, a])
    assert [differing(state, cold[folder]) for state, folder in zip(states, (a, b, a), strict=True)] == [[], [], []]
    assert not moved
    assert against_b
    assert not against_a


def left_to_the_collector(arguments, capability):
    _, engine = in_process.load_engine(arguments, capability)
    weights = Checkpoint(arguments["model_path"])
    with qrefit.connect(engine) as link:
        link.sync(weights)
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        link.sync(weights)
        gc.collect()
    return sum(each.nbytes for each in gc.garbage if isinstance(each, torch.Tensor))


def test_staging_is_freed_without_the_garbage_collector(run, checkpoints):
    case = CASES["fp8-deepgemm"]
    assert run(left_to_the_collector, engine_arguments(checkpoints(case.family)[0], case), case.capability) == 0


def start(arguments, capability):
    return contents(in_process.load_engine(arguments, capability)[0].model)


@pytest.mark.parametrize("name", ["mxfp8-hopper", "mxfp8-trtllm"] + ([] if OLD else ["mxfp4-deepgemm"]))
def test_a_compressed_tensors_checkpoint_starts_like_its_bf16_origin(name, run, checkpoints, tmp_path):
    case, (origin, _) = CASES[name], checkpoints("qwen3_moe")
    qrefit.save(str(origin), case.recipe, tmp_path / "stored", dialect="compressed-tensors")
    stored = run(start, engine_arguments(tmp_path / "stored", case._replace(recipe=None)), case.capability)
    assert not differing(stored, run(start, engine_arguments(origin, case), case.capability))


@pytest.mark.skipif(OLD, reason="0.5.12 has no MXFP4")
def test_mxfp4_beside_fp8_starts_from_its_own_checkpoint(run, checkpoints, tmp_path):
    case, (origin, _) = CASES["fp8-mxfp4-marlin"], checkpoints("qwen3_moe")
    qrefit.save(str(origin), case.recipe, tmp_path / "stored", dialect="sglang")
    stored = run(start, engine_arguments(tmp_path / "stored", case._replace(recipe=None)), case.capability)
    assert not differing(stored, run(start, engine_arguments(origin, case), case.capability))
    # SGLang repacks MXFP4 for Marlin alike with and without FP8 beside it, from two spellings.
    alone = run(start, engine_arguments(origin, case._replace(recipe=Recipe(moe="mxfp4"))), case.capability)
    packed = [name for name in alone if re.search(r"experts\.w\d+_weight(_scale)?$", name)]
    assert len(packed) == 8 and [stored[name] for name in packed] == [alone[name] for name in packed]


def start_with_a_scaled_gate(arguments, capability):
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig

    MoeRunnerConfig.gemm1_alpha = property(lambda _: 1.702, lambda *_: None)
    start(arguments, capability)


@pytest.mark.skipif(OLD, reason="0.5.12 has no MXFP4")
def test_experts_that_marlin_would_shuffle_are_refused(run, checkpoints):
    case = CASES["fp8-mxfp4-marlin"]
    with pytest.raises(qrefit.RecipeError, match="mix up the gate and up rows"):
        run(start_with_a_scaled_gate, engine_arguments(checkpoints("qwen3_moe")[0], case), case.capability)


def notices_and_plans(arguments, capability):
    _, engine = in_process.load_engine(arguments, capability)
    engine.receiver.learn()
    layer = engine.receiver._layers["model.layers.1"]
    return engine.receiver.notices.take(), sorted(layer.plan.left), sorted(layer.shortcuts)


def test_int4_experts_take_no_loop_of_the_engines(run, checkpoints):
    arguments = engine_arguments(checkpoints("qwen3_moe")[0], CASES["int4-marlin"]._replace(recipe=Recipe(moe="int4")))
    assert run(notices_and_plans, arguments, HOPPER) == ([], [], ["model.layers.1.mlp.experts"])


def test_a_checkpoint_in_int4_starts_like_its_bf16_origin(run, checkpoints, tmp_path):
    case, (origin, _) = CASES["int4-marlin"], checkpoints("qwen3_moe")
    qrefit.save(str(origin), case.recipe, tmp_path / "stored")
    stored = run(start, engine_arguments(tmp_path / "stored", case), HOPPER)
    assert not differing(stored, run(start, engine_arguments(origin, case), HOPPER))


def test_a_checkpoint_in_fp8_starts_in_another_format(run, checkpoints, tmp_path):
    case, (origin, _) = CASES["int4-marlin"], checkpoints("qwen3_moe")
    qrefit.save(str(origin), FP8, tmp_path / "fp8")
    qrefit.save(tmp_path / "fp8", case.recipe, tmp_path / "int4", dialect="sglang")
    arguments = engine_arguments(tmp_path / "fp8", case)
    assert not differing(run(start, arguments, HOPPER), run(cold_load, stock(arguments, tmp_path / "int4"), HOPPER))


def test_modelopts_own_file_and_its_cache_scales_outlast_a_refit(run, checkpoints, tmp_path):
    case, (a, b) = Case("llama", Recipe("nvfp4"), BLACKWELL, ""), checkpoints("llama")
    qrefit.save(str(a), case.recipe, folder := tmp_path / "stored", dialect="sglang")
    config, beside = (json.loads((folder / name).read_text()) for name in ("config.json", "hf_quant_config.json"))
    del config["quantization_config"]
    beside["quantization"]["kv_cache_quant_algo"] = "FP8"
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(json.dumps(beside))
    scales = {f"model.layers.{n}.self_attn.{x}_proj.{x}_scale": torch.tensor(0.25) for n in (0, 1) for x in "kv"}
    save_file(load_file(folder / "model.safetensors") | scales, folder / "model.safetensors")
    arguments = engine_arguments(folder, case._replace(recipe=None))
    cold = run(cold_load, stock(arguments, folder), BLACKWELL)
    assert cold["model.layers.1.self_attn.attn.k_scale"][3] == as_bytes(torch.tensor(0.25))
    (first, _, last), moved, (_, against_a) = run(refit, arguments, BLACKWELL, [b, a])
    assert not (differing(first, cold) or differing(last, cold) or moved or against_a)


def scales_tokens(arguments, capability, folder):
    runner, engine = in_process.load_engine(arguments, capability)
    with qrefit.connect(engine) as link:
        link.sync(Checkpoint(folder))
        method = runner.model.model.layers[0].mlp.experts.quant_method
        return method.quant_config.use_per_token_activation, link.recipe.activations, link.verify(Checkpoint(folder))


@pytest.mark.skipif(OLD, reason="it asks this release's configuration")
def test_token_scales_switch_sglang_over(run, checkpoints):
    a, b = checkpoints("qwen3_moe")
    case = CASES["nvfp4-trtllm"]._replace(recipe=Recipe(moe="nvfp4", activations="token_scales"))
    assert run(scales_tokens, engine_arguments(a, case), BLACKWELL, b) == (True, "token_scales", [])


@pytest.mark.skipif(OLD, reason="it has no Marlin for MXFP4")
def test_gpt_oss_starts_as_it_is_published_or_on_dummy_weights(run, checkpoints, tmp_path):
    case, (origin, _) = CASES["gpt-oss"], checkpoints("gpt_oss")
    qrefit.save(str(origin), case.recipe, tmp_path / "stored")
    arguments = engine_arguments(tmp_path / "stored", case)
    (first, _), _, _ = run(refit, arguments, HOPPER, [origin])
    (_, synced), moved, _ = run(refit, arguments | {"load_format": "dummy"}, HOPPER, [origin])
    assert not (differing(first, synced) or moved)
    assert run(notices_and_plans, arguments, HOPPER) == ([], [], ["model.layers.1.mlp.experts"])


def test_overrides_reach_the_engines_manifest(run, checkpoints):
    origin, _ = checkpoints("qwen3_moe")
    arguments = launch_args(origin, dtype="float16", json_model_override_args={"num_hidden_layers": 1})
    found = run(start, arguments, None)
    assert found["model.layers.0.mlp.experts.w13_weight"][0] == "float16"
    assert not [name for name in found if ".layers.1." in name]
