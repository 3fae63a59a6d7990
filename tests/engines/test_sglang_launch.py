"""`launch_args` with no SGLang. tests/sglang checks the same arguments against the real one."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file

from qrefit import Recipe, RecipeError
from qrefit._manifest import Manifest
from qrefit.engines.sglang import launch_args
from qrefit.engines.sglang._configuration import served_manifest
from qrefit.engines.sglang._settings import LOADER, Settings

AMPERE, HOPPER, BLACKWELL, SM120 = (8, 0), (9, 0), (10, 0), (12, 0)
OLD = "0.5.12"
FP8, MXFP8 = Recipe("fp8", "fp8"), Recipe("mxfp8", "mxfp8")
UE8M0 = Recipe("fp8", "fp8", scale_rule="round_up")
MXFP4, NVFP4 = Recipe(moe="mxfp4"), Recipe(moe="nvfp4")
QWEN = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16", "vocab_size": 256}
QWEN |= {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
QWEN |= {"head_dim": 128, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
QWEN |= {"norm_topk_prob": True}
DEEPSEEK = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "num_key_value_heads": 8}
DEEPSEEK |= {"n_routed_experts": 8, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
GRANITE = {"architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "intermediate_size": 256}
UNNORMALIZED = {"norm_topk_prob": False}
TRTLLM = "flashinfer_trtllm"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
NATIVE_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def compressed(bits, kind="float", group_size=32, ignore=("lm_head",)):
    weights = {"num_bits": bits, "type": kind, "symmetric": True, "strategy": "group", "group_size": group_size}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("ENABLE_JIT_DEEPGEMM", "PLUGINS", "FP8_IGNORED_LAYERS", "USE_CPU_ENGINE"):
        monkeypatch.delenv(f"SGLANG_{name}", raising=False)


@pytest.fixture
def launch(tmp_path):
    def launch(recipe=None, capability=HOPPER, version="1.0.1", config=(), **server_args):
        (tmp_path / "config.json").write_text(json.dumps(QWEN | dict(config)))
        return launch_args(tmp_path, recipe, capability=capability, version=version, **server_args)

    return launch


def overrides(arguments):
    return json.loads(arguments["json_model_override_args"])


def settings(arguments):
    return Settings.from_server_args(SimpleNamespace(**arguments))


def backends(arguments):
    return arguments.get("fp8_gemm_runner_backend"), arguments.get("moe_runner_backend")


@pytest.mark.parametrize(
    ("recipe", "capability", "version", "method", "expected", "weight_only"),
    [
        (FP8, HOPPER, "1.0.1", "fp8", ("deep_gemm", "deep_gemm"), ()),
        (FP8, HOPPER, OLD, "fp8", ("deep_gemm", None), ()),
        (FP8, (8, 9), "1.0.1", "fp8", (None, None), ()),
        (FP8, SM120, "1.0.1", "fp8", (None, None), ()),
        (Recipe("fp8"), AMPERE, "1.0.1", "fp8", (None, None), ("fp8",)),
        (Recipe("fp8"), HOPPER, "1.0.1", "fp8", ("deep_gemm", None), ()),
        (UE8M0, BLACKWELL, "1.0.1", "fp8", ("deep_gemm", "deep_gemm"), ()),
        (UE8M0, BLACKWELL, OLD, "fp8", ("deep_gemm", None), ()),
        (MXFP8, BLACKWELL, "1.0.1", "mxfp8", ("deep_gemm", "deep_gemm"), ()),
        (MXFP8, (10, 3), OLD, "mxfp8", (None, "flashinfer_trtllm"), ()),
        (MXFP8, HOPPER, "1.0.1", "fp8", ("triton", "triton"), ()),
        (MXFP8, SM120, OLD, "fp8", ("triton", "triton"), ()),
        (MXFP4, BLACKWELL, "1.0.1", "compressed-tensors", (None, "deep_gemm"), ()),
        (MXFP4, HOPPER, "1.0.1", "compressed-tensors", (None, "marlin"), ("mxfp4",)),
        (
            Recipe(moe="mxfp4", activations=False),
            BLACKWELL,
            "1.0.1",
            "compressed-tensors",
            (None, "marlin"),
            ("mxfp4",),
        ),
        (NVFP4, BLACKWELL, OLD, "modelopt", (None, None), ()),
        (NVFP4, HOPPER, "1.0.1", "modelopt", (None, None), ("nvfp4",)),
    ],
)
def test_picks_the_form_and_the_back_ends(launch, recipe, capability, version, method, expected, weight_only):
    arguments = launch(recipe, capability, version)
    assert overrides(arguments)["quantization_config"]["quant_method"] == method
    assert backends(arguments) == expected
    as_fp8 = recipe is MXFP8 and method == "fp8"
    served = replace(recipe, activations="float_scales") if as_fp8 else recipe
    expected = Settings(served, Manifest.resolve(QWEN, recipe).digest, as_fp8, False, weight_only)
    assert replace(settings(arguments), kernels=None) == expected


def test_an_unquantized_engine_gets_the_plugin_and_nothing_else(launch, tmp_path):
    arguments = launch(capability=None, port=1234)
    assert set(overrides(arguments)) == {"qrefit"}
    assert settings(arguments).recipe == Recipe()
    del arguments["json_model_override_args"]
    added = {"custom_weight_loader": [LOADER], "weight_version": "0"}
    assert arguments == {"model_path": str(tmp_path), "port": 1234, **added}


def test_settings_are_absent_from_other_engines_and_missed_where_they_were_lost():
    assert settings({"custom_weight_loader": None, "json_model_override_args": "{}"}) is None
    with pytest.raises(RecipeError, match="lost qrefit's settings"):
        settings({"custom_weight_loader": [LOADER], "json_model_override_args": "{}"})


@pytest.mark.parametrize("spell", [json.dumps, dict])
def test_keeps_the_users_overrides_and_loaders(launch, spell):
    loaders = ["mine.load"]
    arguments = launch(FP8, json_model_override_args=spell({"num_hidden_layers": 1}), custom_weight_loader=loaders)
    assert overrides(arguments)["num_hidden_layers"] == 1
    assert settings(arguments).digest == Manifest.resolve(QWEN | {"num_hidden_layers": 1}, FP8).digest
    assert (arguments["custom_weight_loader"], loaders) == (["mine.load", LOADER], ["mine.load"])


@pytest.mark.parametrize("recipe", [Recipe(), FP8, MXFP8, MXFP4, NVFP4], ids=str)
def test_its_own_result_goes_through_again_unchanged(launch, recipe):
    arguments = launch(recipe)
    assert launch(recipe, **arguments) == arguments


@pytest.mark.parametrize("word", ["0", "false", "OFF"])
def test_does_not_pin_deep_gemm_where_it_is_switched_off(launch, monkeypatch, word):
    monkeypatch.setenv("SGLANG_ENABLE_JIT_DEEPGEMM", word)
    assert backends(launch(FP8, BLACKWELL)) == (None, None)
    assert settings(launch(FP8, BLACKWELL)).recipe == FP8
    assert backends(launch(MXFP8, BLACKWELL)) == (None, "flashinfer_trtllm")
    assert backends(launch(MXFP4, BLACKWELL)) == (None, "marlin")
    with pytest.raises(RecipeError, match="switched off"):
        launch(FP8, moe_runner_backend="deep_gemm")


def test_does_not_pin_deep_gemm_for_experts_that_it_cannot_tile(launch):
    assert backends(launch(MXFP4, BLACKWELL, tp_size=4)) == (None, "marlin")


@pytest.mark.parametrize(
    ("recipe", "gpu", "version", "config", "wrong", "default"),
    [
        (MXFP4, HOPPER, "1.0.1", {}, "flashinfer_mxfp4", "marlin"),
        (MXFP4, BLACKWELL, "1.0.1", {"moe_intermediate_size": 192}, "flashinfer_mxfp4", "marlin"),
        (MXFP4, SM120, "1.0.1", DEEPSEEK, "flashinfer_mxfp4", "marlin"),
        (MXFP4, SM120, "1.0.1", {}, None, "flashinfer_mxfp4"),
        (MXFP8, BLACKWELL, OLD, UNNORMALIZED, TRTLLM, "cutlass"),
        (MXFP8, BLACKWELL, OLD, GRANITE, TRTLLM, "flashinfer_trtllm_routed"),
        (UE8M0, BLACKWELL, OLD, UNNORMALIZED, TRTLLM, "triton"),
        (NVFP4, BLACKWELL, OLD, UNNORMALIZED, TRTLLM, "flashinfer_cutlass"),
        (NVFP4, BLACKWELL, OLD, DEEPSEEK | UNNORMALIZED, TRTLLM, "flashinfer_cutlass"),
        (NVFP4, BLACKWELL, OLD, DEEPSEEK, None, None),
        (NVFP4, BLACKWELL, OLD, DEEPSEEK | {"model_type": "glm4_moe_lite"}, TRTLLM, "flashinfer_cutlass"),
        (Recipe("mxfp8"), BLACKWELL, OLD, UNNORMALIZED, TRTLLM, "triton"),
        (NVFP4, BLACKWELL, "1.0.1", UNNORMALIZED, "flashinfer_trtllm_routed", None),
    ],
)
def test_no_back_end_is_used_that_would_compute_another_model(launch, recipe, gpu, version, config, wrong, default):
    assert launch(recipe, gpu, version, config).get("moe_runner_backend") == default
    if wrong:
        with pytest.raises(RecipeError, match=f"'{wrong}'.*would serve another model"):
            launch(recipe, gpu, version, config, moe_runner_backend=wrong)


def test_a_routing_setting_that_is_left_out_has_the_familys_default(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({key: QWEN[key] for key in QWEN.keys() - {"norm_topk_prob"}}))
    assert launch_args(tmp_path, NVFP4, capability=BLACKWELL, version=OLD)["moe_runner_backend"] == "flashinfer_cutlass"


@pytest.mark.parametrize(
    ("recipe", "gpu", "arguments", "activations"),
    [
        (FP8, HOPPER, {}, True),
        (UE8M0, HOPPER, {}, "float_scales"),
        (UE8M0, BLACKWELL, {}, True),
        (UE8M0, BLACKWELL, {"version": OLD}, {"linear": True, "moe": "float_scales"}),
        (UE8M0, BLACKWELL, {"fp8_gemm_runner_backend": "triton"}, {"linear": "float_scales", "moe": True}),
        (Recipe("fp8"), AMPERE, {}, False),
        (Recipe("fp8", activations=False), HOPPER, {}, True),
        (MXFP8, HOPPER, {}, "float_scales"),
        (NVFP4, HOPPER, {}, False),
        (NVFP4, BLACKWELL, {}, True),
        (Recipe("nvfp4", "nvfp4"), BLACKWELL, {"moe_runner_backend": "marlin"}, {"linear": True, "moe": False}),
        (Recipe("mxfp4", "mxfp4"), BLACKWELL, {}, {"linear": False, "moe": True}),
    ],
)
def test_the_handshake_says_what_the_kernels_do_with_activations(launch, recipe, gpu, arguments, activations):
    arguments = launch(recipe, gpu, **arguments)
    sent = served_manifest(arguments["model_path"], overrides(arguments), settings(arguments).recipe).to_dict()
    manifest = Manifest.from_dict(json.loads(json.dumps(sent)))
    assert manifest.served_recipe == replace(recipe, activations=activations)
    assert [manifest.with_recipe(each).differences(manifest) for each in (recipe, manifest.served_recipe)] == [[], []]
    # What a trainer of the first release reads.
    assert sent["recipe"]["activations"] in (True, False, "float_scales")
    assert manifest.digest == Manifest.resolve(QWEN, recipe).digest


def test_a_link_that_may_move_is_followed_once(launch, tmp_path):
    folder = launch()["model_path"]
    (latest := tmp_path / "latest").symlink_to(folder)
    arguments = launch_args(latest, model_path=latest)
    assert (arguments["model_path"], arguments["served_model_name"]) == (folder, str(latest))


def test_a_revision_decides_which_model_it_is(tmp_path, monkeypatch):
    def download(model, name, revision=None):
        if name != "config.json":
            raise EntryNotFoundError(name)
        layers = {None: 2, "shallow": 1}[revision]
        (tmp_path / name).write_text(json.dumps(QWEN | {"num_hidden_layers": layers}))
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    arguments = launch_args("org/model", FP8, capability=HOPPER, version="1.0.1", revision="shallow")
    assert arguments["revision"] == "shallow"
    assert settings(arguments).digest == Manifest.resolve(QWEN | {"num_hidden_layers": 1}, FP8).digest
    with pytest.raises(RecipeError, match="revision 'absent'"):
        launch_args("org/model", FP8, revision="absent")


@pytest.mark.parametrize(
    "width, experts, sizes, suits",
    [
        (768, 128, {}, False),
        (1536, 128, {}, True),
        (1536, 128, {"tp_size": 2}, False),
        (512, 128, {}, False),
        (512, 128, {"tp_size": 2, "ep_size": 2}, True),
        (4096, 384, {}, False),
    ],
)
def test_the_old_release_has_deep_gemm_for_some_experts_only(launch, width, experts, sizes, suits):
    config = {"moe_intermediate_size": width, "num_experts": experts}
    assert backends(launch(FP8, config=config, **sizes)) == ("deep_gemm", "deep_gemm")
    assert backends(launch(FP8, HOPPER, OLD, config, **sizes)) == ("deep_gemm", "deep_gemm" if suits else None)
    if not suits:
        with pytest.raises(RecipeError, match="use 'triton'"):
            launch(FP8, HOPPER, OLD, config, moe_runner_backend="deep_gemm", **sizes)


def test_keeps_a_back_end_that_can_be_refitted(launch):
    arguments = launch(FP8, BLACKWELL, fp8_gemm_runner_backend="triton", moe_runner_backend="flashinfer_trtllm")
    assert backends(arguments) == ("triton", "flashinfer_trtllm")
    assert settings(arguments).recipe == FP8
    assert backends(launch(FP8, moe_runner_backend="auto")) == ("deep_gemm", "deep_gemm")


def test_fp8_on_blackwells_deep_gemm_has_another_recipe(launch):
    with pytest.warns(UserWarning, match="scale_rule='round_up'"):
        found = settings(launch(FP8, BLACKWELL))
    assert (found.recipe, found.digest) == (UE8M0, Manifest.resolve(QWEN, UE8M0).digest)
    assert found.digest != Manifest.resolve(QWEN, FP8).digest
    with pytest.raises(RecipeError, match="round_up"):
        launch(Recipe("fp8", scale_rule="amax"), BLACKWELL)


@pytest.mark.parametrize("where", [{"device": "cpu"}, {"capability": AMPERE}, {"moe_runner_backend": "triton"}])
def test_says_where_mxfp4_is_expanded(launch, where):
    with pytest.warns(UserWarning, match="expands MXFP4 experts to BF16"):
        assert settings(launch(MXFP4, **where)).weight_only == ("mxfp4",)


def test_says_which_gpu_it_assumes(launch, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.warns(UserWarning, match="No GPU is visible"):
        assert backends(launch(MXFP4, None)) == (None, "deep_gemm")


def test_compressed_mxfp8_becomes_native_from_an_override_or_the_checkpoint(launch):
    given = {"quantization_config": compressed(8)}
    overridden = launch(None, BLACKWELL, json_model_override_args=json.dumps(given))
    stored = launch(None, BLACKWELL, config=given, quantization="compressed-tensors")
    for arguments in (overridden, stored):
        assert overrides(arguments)["quantization_config"]["quant_method"] == "mxfp8"
        assert settings(arguments).digest == Manifest.resolve(QWEN, MXFP8).digest
        assert "quantization" not in arguments
    assert (settings(overridden).prequantized, settings(stored).prequantized) == (False, True)


@pytest.mark.parametrize("asked", [True, "float_scales"])
@pytest.mark.parametrize(("gpu", "served"), [(HOPPER, "float_scales"), (BLACKWELL, True)])
def test_the_engines_recipe_says_how_its_mxfp8_kernel_scales_activations(launch, asked, gpu, served):
    found = settings(launch(Recipe("mxfp8", "mxfp8", activations=asked), gpu))
    assert (found.recipe.activations, found.digest) == (served, Manifest.resolve(QWEN, MXFP8).digest)


def test_a_stored_mxfp4_configuration_means_the_default_recipe(launch):
    stored = compressed(4, ignore=["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$", "mtp"])
    arguments = launch(None, BLACKWELL, config={"quantization_config": stored})
    assert settings(arguments).digest == Manifest.resolve(QWEN, MXFP4).digest
    assert backends(arguments) == (None, "deep_gemm")


def test_the_quantization_argument_stands_for_a_recipe(launch):
    assert settings(launch(quantization="fp8")).recipe == FP8


def test_a_checkpoint_takes_another_recipe_only_from_fp8_or_on_dummy_weights(launch):
    config = {"quantization_config": NATIVE_FP8}
    assert settings(launch(FP8, config=config)).prequantized
    assert not settings(launch(MXFP8, config=config)).prequantized
    with pytest.raises(RecipeError, match="checkpoint has mxfp8 where fp8"):
        launch(FP8, config={"quantization_config": {"quant_method": "mxfp8"}})
    assert not settings(launch(MXFP8, config=config, load_format="dummy")).prequantized
    assert overrides(launch(Recipe(), config=config, load_format="dummy"))["quantization_config"] is None


@pytest.mark.parametrize(
    "foreign",
    [AWQ, {"quant_method": "gptq", "bits": 4}, compressed(4, "int", 128), {"quant_method": "fp8"}],
    ids=["awq", "gptq", "int4", "per-tensor"],
)
def test_foreign_quantization_passes_through_untouched(launch, tmp_path, foreign):
    given = {"pp_size": 2, "moe_runner_backend": "humming"}
    with pytest.warns(UserWarning, match="cannot refit it"):
        assert launch(config={"quantization_config": foreign}, **given) == {"model_path": str(tmp_path), **given}
    given = {"json_model_override_args": json.dumps({"quantization_config": foreign})}
    with pytest.warns(UserWarning, match="cannot refit it"):
        assert launch(**given) == {"model_path": str(tmp_path), **given}
    with pytest.raises(RecipeError, match=r"none of qrefit's formats|has int4_g128 where fp8"):
        launch(FP8, config={"quantization_config": foreign})


def test_int4_experts_as_kimi_ships_them(launch):
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    stored = compressed(4, "int", 32, ignore) | {"format": "pack-quantized"}
    arguments = launch(Recipe(moe="int4"), config=DEEPSEEK | {"quantization_config": stored}, tp_size=8, ep_size=8)
    assert settings(arguments).prequantized and backends(arguments) == (None, "marlin")
    for change in ({"actorder": "group"}, {"symmetric": False}, {"group_size": 64}):
        stored = compressed(4, "int", 32, ignore)
        stored["config_groups"]["group_0"]["weights"] |= change
        with pytest.raises(RecipeError, match="none of qrefit's formats"):
            launch(Recipe(moe="int4"), config=DEEPSEEK | {"quantization_config": stored})


def test_engine_and_manifest_compute_in_one_dtype(launch):
    assert launch(config={"dtype": "float32"})["dtype"] == "bfloat16"
    half = Manifest.resolve(QWEN | {"dtype": "float16"}, Recipe())
    assert settings(launch(dtype="half")).digest == half.digest != settings(launch()).digest


def test_shared_experts_of_another_format_are_not_fused(launch):
    assert launch(NVFP4, config=DEEPSEEK)["disable_shared_experts_fusion"]
    assert "disable_shared_experts_fusion" not in launch(FP8, config=DEEPSEEK)


@pytest.mark.parametrize(
    ("recipe", "split"),
    [
        (FP8, {"tp_size": 2}),
        (FP8, {"tp_size": 8, "ep_size": 4}),
        (FP8, {"tp_size": 8, "moe_a2a_backend": "deepep"}),
        (MXFP8, {"tp_size": 8}),
        (Recipe(), {"speculative_algorithm": "NGRAM", "enable_lora": False, "cpu_offload_gb": 0, "pp_size": 1}),
    ],
)
def test_accepts_what_keeps_blocks_and_weights_whole(launch, recipe, split):
    assert split.items() <= launch(recipe, **split).items()


REFUSED = [
    (Recipe("mxfp8", "mxfp4"), {"capability": BLACKWELL}, "BF16 dense layers.*vLLM"),
    (Recipe("fp8", "nvfp4"), {}, "only two formats that it mixes"),
    (MXFP4, {"version": OLD}, "0.5.12 cannot load MXFP4"),
    (NVFP4, {"version": OLD}, "needs SM100"),
    (Recipe(moe="nvfp4", activations=False), {"version": OLD, "capability": BLACKWELL}, "no weight-only NVFP4"),
    (FP8, {"capability": AMPERE}, "FP8 experts: that needs SM89"),
    (FP8, {"device": "cpu"}, "on a CPU"),
    (FP8, {"device": "xpu"}, "NVIDIA"),
    (FP8, {"version": "0.4.9"}, "SGLang 0.4.9"),
    (FP8, {"capability": "9.0"}, "such as"),
    (FP8, {"moe_runner_backend": "marlin"}, "moe_runner_backend='marlin'.*'triton'"),
    (MXFP8, {"fp8_gemm_runner_backend": "deep_gemm"}, "fp8_gemm_runner_backend='deep_gemm'"),
    (MXFP4, {"moe_runner_backend": "deep_gemm"}, "'deep_gemm'.*'marlin'"),
    (NVFP4, {"capability": BLACKWELL, "moe_runner_backend": "flashinfer_cutedsl"}, "flashinfer_cutedsl"),
    (MXFP4, {"capability": BLACKWELL, "moe_a2a_backend": "megamoe"}, "megamoe"),
    (FP8, {"tp_size": 4}, "256 rows.*4 ranks.*ep_size until tp_size / ep_size is 2"),
    (Recipe("fp8"), {"tp_size": 16}, "o_proj.*tp_size=8"),
    (Recipe("fp8"), {"config": {"head_dim": 96}}, "k_proj.*'q_proj', 'k_proj', 'v_proj'"),
    (FP8, {"tp_size": 3, "ep_size": 3, "config": {"num_attention_heads": 6}}, "8 experts"),
    (FP8, {"tp_size": 2, "ep_size": 4}, "does not divide tp_size"),
    (FP8, {"tp_size": 0}, "positive integer"),
    (FP8, {"quantization": "awq"}, "awq"),
    (FP8, {"quantization": "mxfp8"}, "contradicts"),
    (FP8, {"json_model_override_args": json.dumps({"quantization_config": compressed(8)})}, "has mxfp8 where fp8"),
    (FP8, {"json_model_override_args": "{'a': 1}"}, "not a JSON object"),
    (FP8, {"json_model_override_args": "[" * 100_000}, "not a JSON object"),
    (FP8, {"model_path": "other"}, "another model"),
    ("fp8", {}, "qrefit.Recipe"),
    (NVFP4, {"config": DEEPSEEK, "enforce_shared_experts_fusion": True}, "one format"),
    (None, {"dtype": "float32"}, "float32"),
    (None, {"pp_size": 2, "version": "0.5.12"}, "pipeline parallelism"),
    (None, {"enable_eplb": True, "enable_dp_attention_local_control_broadcast": True}, "both enable_eplb and"),
    (FP8, {"tp_size": 2, "attn_dp_size": 4}, "4 attention groups"),
    (None, {"tokenizer_worker_num": 2}, "tokenizer workers"),
    (None, {"speculative_algorithm": "DFLASH"}, "kind of speculative decoding.*EAGLE"),
    (None, {"speculative_algorithm": "EAGLE", "pp_size": 2}, "draft and pipeline stages"),
    (None, {"speculative_algorithm": "eagle", "speculative_draft_model_quantization": "fp8"}, "as it is stored"),
    (FP8, {"enable_lora": True, "moe_runner_backend": "deep_gemm"}, "'deep_gemm'.*use 'triton'"),
    (None, {"elastic_ep_backend": "mooncake"}, "elastic"),
    (None, {"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}, "hicache_storage_backend"),
    (None, {"enable_lmcache": True}, "KV cache outside"),
    (None, {"disaggregation_mode": "decode", "enable_pd_role_switch": True}, "change roles"),
    (Recipe(moe="int4"), {"dtype": "float16"}, "BF16 scales"),
    (Recipe(moe="int4", group_size=128), {"tp_size": 4}, "cuts int4_g128's blocks of 128"),
    (FP8, {"version": "latest"}, "such as '1.0.1'"),
    (None, {"cpu_offload_gb": 4}, "offload"),
    (None, {"weight_cache_mode": "client"}, "IPC weight cache"),
    (None, {"load_format": "sharded_state"}, "sharded_state"),
]


@pytest.mark.parametrize(("recipe", "arguments", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_refuses_by_name(launch, recipe, arguments, message):
    with pytest.raises(RecipeError, match=message):
        launch(recipe, **arguments)


@pytest.mark.parametrize("version", ["0.5.13.post1", "0.5.21.dev7+gabc", "1.2.0"])
def test_an_untested_version_gets_one_warning(launch, version):
    with pytest.warns(UserWarning, match="not tested with SGLang") as caught:
        arguments = launch(FP8, version=version)
    assert len(caught) == 1 and settings(arguments).digest == settings(launch(FP8)).digest


def test_experts_with_adapters_get_a_kernel_that_takes_them(launch):
    assert backends(launch(FP8, enable_lora=True)) == ("deep_gemm", "triton")
    assert backends(launch(NVFP4, lora_paths=["adapter"])) == (None, "marlin")
    with pytest.raises(RecipeError, match="cannot add LoRA to mxfp4 experts"):
        launch(MXFP4, enable_lora=True)
    assert backends(launch(FP8, enable_lora=True, lora_target_modules=["q_proj"])) == ("deep_gemm", "deep_gemm")


def test_older_releases_follow_moved_experts_only_through_a_dispatcher(launch):
    assert launch(FP8, version="0.5.23", enable_eplb=True)["enable_eplb"]
    assert launch(FP8, version="0.5.19", enable_eplb=True, moe_a2a_backend="deepep")["enable_eplb"]
    with pytest.raises(RecipeError, match=r"DeepEP works.*enable_eplb"):
        launch(FP8, version="0.5.19", enable_eplb=True)


def test_token_scales_reach_only_experts_on_trtllm(launch, monkeypatch):
    recipe = Recipe("nvfp4", "nvfp4", activations="token_scales")
    arguments = launch(recipe, BLACKWELL)
    assert arguments["moe_runner_backend"] == TRTLLM and settings(arguments).recipe == Recipe("nvfp4", "nvfp4")
    assert settings(arguments).kernels == {"linear": True, "moe": "token_scales"}
    assert settings(launch(recipe)).kernels is False
    with pytest.raises(RecipeError, match="flashinfer_cutlass"):
        launch(recipe, BLACKWELL, moe_runner_backend="flashinfer_cutlass")
    with pytest.raises(RecipeError, match="token_scales need TRT-LLM"):
        launch(recipe, BLACKWELL, OLD)
    monkeypatch.setenv("SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION", "1")
    assert settings(launch(NVFP4, BLACKWELL)).kernels == "token_scales"


def test_a_draft_is_looked_for_before_anything_loads(launch, tmp_path):
    tensors = {"model.norm.weight": torch.ones(512)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(RecipeError, match="holds no draft layers"):
        launch(FP8, speculative_algorithm="NEXTN")
    draft = {"mtp.fc.weight": torch.ones(512, 1024), "mtp.norm.weight": torch.ones(512)}
    save_file(tensors | draft, tmp_path / "model.safetensors")
    arguments = launch(FP8, speculative_algorithm="NEXTN")
    assert settings(arguments).wide_draft and arguments["speculative_moe_runner_backend"] == "triton"
    with pytest.raises(RecipeError, match="all of the draft or none"):
        launch(replace(FP8, frozen=["mtp.fc"]), speculative_algorithm="NEXTN")


@pytest.mark.parametrize("variable", ["SGLANG_PLUGINS", "SGLANG_FP8_IGNORED_LAYERS"])
def test_refuses_an_environment_that_would_undo_the_arguments(launch, monkeypatch, variable):
    monkeypatch.setenv(variable, "other")
    with pytest.raises(RecipeError, match=variable):
        launch(FP8)


def test_the_remedy_for_a_ragged_fused_matrix_works(launch):
    arguments = launch(Recipe("fp8", ignore=["q_proj", "k_proj", "v_proj"]), config={"head_dim": 96})
    assert "layers.1.self_attn.qkv_proj" in overrides(arguments)["quantization_config"]["ignored_layers"]
