"""What `launch_args` makes, as SGLang's own parser, configuration classes and name matching read it."""

import argparse
import os
import re
import shutil

import pytest
import torch

from qrefit import Recipe, RecipeError
from qrefit._manifest import Manifest
from qrefit._manifest.choice import unit_of
from qrefit.engines.sglang import _backends, launch_args
from qrefit.engines.sglang._flags import parse_flags
from qrefit.engines.sglang._target import Target
from qrefit.engines.sglang._unsupported import FEATURES
from tests.sglang import in_process
from tests.sglang.harness import OLD, VERSION

HYBRID = [r"re:.*in_proj_[ab]$"]
SOME = ["model.layers.0.self_attn.o_proj", r"re:.*layers\.1\.self_attn\.[qkv]_proj", r"re:.*layers\.0\.\w+\.experts"]
MLA = ["kv_b_proj", "q_a_proj", "kv_a_proj_with_mqa", "model.layers.1.mlp.shared_experts"]
IGNORES = {
    "qwen3_moe": SOME,
    "mixtral": SOME,
    "qwen3_5_moe": [*HYBRID, "in_proj_qkv", "in_proj_z", "out_proj", "self_attn", r"re:.*layers\.1\.mlp\.experts"],
    "deepseek_v3": MLA,
}
CASES = [(family, Recipe(name, name, ignore)) for name in ("fp8", "nvfp4") for family, ignore in IGNORES.items()]
CASES.remove(("mixtral", Recipe("nvfp4", "nvfp4", SOME)))
CASES += [("qwen3_moe", Recipe("fp8")), ("qwen3_moe", Recipe(moe="mxfp8")), ("granite_moe", Recipe("fp8", "fp8", SOME))]
if not OLD:
    CASES += [(family, Recipe(moe="mxfp4")) for family in ("deepseek_v3", "qwen3_5_moe")]
    CASES += [(family, Recipe(moe="mxfp4", ignore=SOME[2:])) for family in ("qwen3_moe", "mixtral")]


def short(module):
    """The layer's number and the module's own name, which is all that the engine's names share with a checkpoint's."""
    return re.search(r"\d+|$", module)[0], module.rpartition(".")[2]


def quantized_modules(arguments, capability):
    model = in_process.load_runner(arguments, capability).model
    weights = {name: getattr(m, "w13_weight", getattr(m, "weight", None)) for name, m in model.named_modules()}
    return sorted(short(name) for name, w in weights.items() if isinstance(w, torch.Tensor) and w.element_size() == 1)


@pytest.fixture(scope="module")
def options():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return {action.dest: action for action in parser._actions}


@pytest.mark.parametrize(("family", "recipe"), CASES, ids=[f"{name}-{r.linear}-{r.moe}" for name, r in CASES])
def test_sglang_quantizes_exactly_the_manifests_layers(family, recipe, run, checkpoints):
    folder = checkpoints(family)[0]
    capability = (9, 0) if "fp8" in (recipe.linear, recipe.moe) else (10, 0)
    backend = {"moe_runner_backend": "flashinfer_cutlass"} if recipe.moe == "nvfp4" else {}
    arguments = launch_args(folder, recipe, capability=capability, load_format="dummy", **backend)
    expected = sorted({short(unit_of(entry)) for entry in Manifest.resolve(folder, recipe).entries if entry.format})
    assert expected
    assert run(quantized_modules, arguments, capability) == expected


def test_every_back_end_on_offer_is_one_of_sglangs(options):
    offered = set()
    for capability in ((8, 0), (8, 9), (9, 0), (10, 0), (11, 0), (12, 0)):
        for make in _backends.OFFERS.values():
            try:
                offer = make(_backends.Case(Target(VERSION, capability, True), "deepep", False, True, True))
            except RecipeError:
                continue
            offered |= {(offer.argument, name) for name in offer.refittable}
    assert len(offered) > 15
    assert not {(argument, name) for argument, name in offered if name not in options[argument].choices}


def test_refused_features_go_by_sglangs_names_and_are_off_by_default():
    from sglang.srt.server_args import ServerArgs

    defaults = ServerArgs(model_path="dummy")
    harmless = {name: values for feature in FEATURES for name, values in feature.harmless.items()}
    newer = {"weight_cache_mode", "startup_weight_load_mode"}
    newer |= {"enable_flexkv", "enable_unified_cache_external_linker"}
    newer |= {"dwdp_size", "dense_dwdp_size", "shared_experts_dwdp_size", "radix_cache_backend", "enable_hi_engram"}
    newer |= {"enable_paged_experts", "enable_nvidia_megakernel", "enable_amd_monokernel"}
    newer |= {"enable_pd_role_switch"}
    absent = {name for name in harmless if not hasattr(defaults, name)}
    assert absent <= newer | {"torchao_config"} if OLD else absent == {"torchao_config"}
    assert not [name for name, values in harmless.items() if getattr(defaults, name, None) not in (None, *values)]


def start_with(arguments, environment):
    os.environ.update(environment)
    in_process.load_engine(arguments)


def test_the_plugin_refuses_what_launch_args_never_saw(run, checkpoints):
    arguments = launch_args(checkpoints("qwen3_moe")[0], device="cpu")
    for variable in ("SGLANG_RUST_SERVER", "SGLANG_SIMULATE_UNIFORM_EXPERTS"):
        with pytest.raises(RecipeError, match=f"{variable}=1"):
            run(start_with, arguments, {variable: "1"})
    with pytest.raises(RecipeError, match=r"flashinfer_mxfp4.*would serve another model"):
        run(start_with, arguments | {"moe_runner_backend": "flashinfer_mxfp4"}, {})
    added = {"hicache_storage_backend": "file"} if OLD else {"radix_cache_backend": "flexkv"}
    with pytest.raises(RecipeError, match=f"KV cache outside the engine.*{next(iter(added))}"):
        run(start_with, arguments | added, {})


def test_the_plugin_reads_arguments_as_sglang_resolved_them(run, checkpoints, tmp_path):
    """A checkpoint that looks like Mistral's own makes SGLang change `load_format`."""
    folder = shutil.copytree(checkpoints("mixtral")[0], tmp_path / "mixtral")
    arguments = launch_args(folder, device="cpu")
    (folder / "params.json").write_text("{}")
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    with pytest.raises(RecipeError, match=r"this way of loading.*load_format='mistral'"):
        run(start_with, arguments, {})


@pytest.mark.parametrize("argument", [{"radix_cache_backend": "flexkv"}, {"dwdp_size": 2}, {"language_only": True}])
def test_launch_args_refuses_other_ways_to_the_same_features(argument, checkpoints):
    with pytest.raises(RecipeError, match=f"Leave out {next(iter(argument))}="):
        launch_args(checkpoints("qwen3_moe")[0], device="cpu", **argument)


def test_flags_become_keywords(tmp_path):
    (tmp_path / "flags.yaml").write_text("mem-fraction-static: 0.25\n")
    flags = ["--tp-size", "2", "--port=30000", "--fp8-gemm-backend", "triton", "--skip-server-warmup"]
    expected = {"tp_size": 2, "port": 30000, "fp8_gemm_runner_backend": "triton", "skip_server_warmup": True}
    assert parse_flags(flags) == expected
    assert parse_flags(["--config", str(tmp_path / "flags.yaml"), *flags]) == expected | {"mem_fraction_static": 0.25}


@pytest.mark.parametrize("flags", [["--no-such-flag"], ["--tp-size", "two"], ["--config", "no-such.yaml"]])
def test_a_bad_flag_is_named(flags):
    with pytest.raises(RecipeError, match=flags[-1]):
        parse_flags(flags)
