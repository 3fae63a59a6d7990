"""What the command makes of a job's arguments, before anything has started."""

import importlib
import json
import sys
from types import SimpleNamespace

import pytest
import torch

import qrefit
from qrefit.engines.sglang import launch_args
from tests.slime import frameworks, weight_updaters

FP8 = "--linear fp8 --moe fp8 --capability 9.0"


@pytest.fixture
def launch(monkeypatch, tmp_path, folder_of):
    def launch(flags=FP8, name="slime", **arguments):
        arguments = {"hf_checkpoint": str(folder_of("qwen3_moe"))} | arguments
        return frameworks.launch(monkeypatch, tmp_path, name, flags, **arguments)

    return launch


@pytest.fixture
def configure(monkeypatch):
    """Gives --sglang-config these models."""

    def configure(*models):
        config = SimpleNamespace(from_yaml=lambda path: SimpleNamespace(models=models))
        frameworks.plant(monkeypatch, "slime", "backends.sglang_utils.sglang_config", SglangConfig=config)

    return configure


def group(role="regular", gpus=1, **overrides):
    return SimpleNamespace(worker_type=role, num_gpus_per_engine=gpus, overrides=overrides)


def model(*groups, updated=True):
    return SimpleNamespace(server_groups=groups, update_weights=updated, resolve=lambda args: None)


@pytest.mark.parametrize("name", ["slime", "miles"])
def test_the_engines_get_what_launch_args_asks_for(launch, name):
    given = {"json_model_override_args": '{"rope_theta": 5.0}', "quantization": "fp8", "mem_fraction_static": 0.7}
    defaults = {"sglang_weight_version": "default", "sglang_moe_runner_backend": "auto"}
    flags = defaults | {f"sglang_{key}": value for key, value in given.items()}
    args = launch(f"{FP8} SCRIPT --lr 1e-6 --help", name, fp16=True, **flags)
    recipe = qrefit.Recipe("fp8", "fp8")
    expected = launch_args(args.hf_checkpoint, recipe, capability=(9, 0), dtype="float16", **given)
    del expected["model_path"], expected["dtype"]  # The frameworks pass these themselves.
    assert {key: getattr(args, f"sglang_{key}") for key in expected} == expected
    assert args.sglang_quantization is None
    assert args.argv == ["--lr", "1e-6", "--help"]
    json.dumps(vars(args))  # They go to wandb, and into Megatron's checkpoints.


def test_formats_override_a_recipe_file(launch, tmp_path):
    (tmp_path / "recipe.yaml").write_text("linear: fp8\nmoe: nvfp4\nignore: [o_proj]")
    args = launch(f"--recipe {tmp_path}/recipe.yaml --moe fp8 --capability 9.0")
    recipe = json.loads(args.sglang_json_model_override_args)["qrefit"]["recipe"]
    assert (recipe["linear"], recipe["moe"], recipe["ignore"]) == ("fp8", "fp8", ["o_proj"])


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("slime", "--link lease_seconds=1.5", {"in_flight": "abort", "lease_seconds": 1.5}),
        ("miles", "--link drain_seconds=None", {"in_flight": "continue", "drain_seconds": None}),
        ("miles", "--link in_flight=continue --link in_flight=drain", {"in_flight": "drain"}),
    ],
)
def test_the_link_pauses_as_the_framework_would_unless_told_otherwise(launch, name, flags, expected):
    assert launch(flags, name, rollout_external=True).qrefit["link"] == {"on_failure": "block", **expected}


def test_the_size_of_an_engine_counts(launch):
    with pytest.raises(qrefit.RecipeError, match="tp_size"):
        launch(rollout_num_gpus_per_engine=4)


def test_external_engines_are_left_as_they_are(launch):
    assert [key for key in vars(launch("--moe fp8", rollout_external=True)) if "sglang" in key] == ["sglang_config"]


@pytest.mark.parametrize(
    ("name", "arguments", "named"),
    [
        ("slime", {"update_weight_transport": "disk"}, "--update-weight-transport disk"),
        ("slime", {"release_train": True, "update_weight_transport": "disk"}, "--release-train"),
        ("slime", {"check_weight_update_equal": True}, "--check-weight-update-equal"),
        ("slime", {"rollout_num_gpus": 0}, "--rollout-num-gpus 0"),
        ("slime", {"sglang_cpu_offload_gb": 4}, "cpu_offload_gb"),
        ("miles", {"debug_train_only": True}, "--debug-train-only"),
        ("miles", {"train_backend": "fsdp"}, "--train-backend fsdp"),
        ("miles", {"lora_rank": 8}, "--lora-rank 8"),
        ("miles", {"pause_generation_mode": "in_place"}, "--pause-generation-mode in_place"),
        ("miles", {"extra_high_precision_layers_hf": [".kv_b_proj."]}, "`ignore`"),
    ],
)
def test_what_cannot_work_is_refused_by_name(launch, name, arguments, named):
    with pytest.raises(qrefit.RecipeError, match=named):
        launch(name=name, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [{"train_env_vars": {"OPEN_TRAINING_INT4_FAKE_QAT_FLAG": "1"}}, {"megatron_deepgemm_forward_layers": [0]}],
)
def test_other_roundings_are_refused_only_beside_qat(launch, arguments):
    launch(**arguments)
    with pytest.raises(qrefit.RecipeError, match=r"OPEN_TRAINING|--megatron-deepgemm"):
        launch(f"{FP8} --qat", **arguments)


@pytest.mark.parametrize(
    "reason",
    [
        {"colocate": True},
        {"kl_coef": 0.1},
        {"use_kl_loss": True},
        {"keep_old_actor": True},
        {"use_opd": True, "opd_type": "megatron"},
    ],
)
def test_miles_may_offload_its_trainer_only_with_a_reason_to_copy_its_weights(launch, reason):
    launch(name="miles", offload_train=True, **reason)
    with pytest.raises(qrefit.RecipeError, match="--no-offload-train"):
        launch(name="miles", offload_train=True, use_opd=True, opd_type="sglang")


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"custom_megatron_init_path": "own.hook"}, "would run without qrefit"),
        ({"train_env_vars": {"OPEN_TRAINING_INT4_FAKE_QAT_FLAG": "1"}}, "OPEN_TRAINING"),
    ],
)
def test_what_slime_overrides_for_its_actor_is_checked_too(launch, tmp_path, overrides, named):
    roles = tmp_path / "roles"
    arguments = {"megatron_config_path": str(roles), "custom_megatron_init_path": "own.hook"}
    roles.write_text(json.dumps({"actor": {"lr": 1e-6}, "critic": overrides}))
    assert launch(f"{FP8} --qat", **arguments).qrefit["own_init"] == "own.hook"
    roles.write_text(json.dumps({"actor": overrides}))
    with pytest.raises(qrefit.RecipeError, match=named):
        launch(f"{FP8} --qat", **arguments)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{FP8} SCRIPT --qat", "--qat is qrefit's flag"),
        (f"{FP8} --link staged=1", "The keys are"),
        (f"{FP8} --link transport=pigeon", "transport is 'pigeon'"),
        ("--moe fp7", "no format"),
        ("--moe fp8", "--capability 9.0"),
    ],
)
def test_wrong_flags_are_refused(launch, monkeypatch, flags, named):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("SGLANG_USE_CPU_ENGINE", raising=False)
    with pytest.raises(qrefit.RecipeError, match=named):
        launch(flags)


def test_a_quantization_that_sglang_would_keep_to_itself_is_refused(launch):
    with pytest.warns(UserWarning, match="cannot refit"), pytest.raises(qrefit.RecipeError, match="Give a recipe"):
        launch("--capability 9.0", sglang_quantization="awq")


def test_groups_of_engines_must_need_the_same_arguments(launch, configure):
    configure(model(group("prefill"), group("placeholder", 8), group("decode", mem_fraction_static=0.5)))
    assert launch(sglang_config="file").qrefit["split_roles"]
    for models, named in (
        ([model(group(), group(moe_runner_backend="triton"))], "different values of moe_runner_backend"),
        ([model(group(json_model_override_args="{}"))], "must change json_model_override_args"),
        ([model(group("encoder"))], "encoder in another server"),
        ([model(group()), model(group(), updated=False)], "several models"),
    ):
        configure(*models)
        with pytest.raises(qrefit.RecipeError, match=named):
            launch(sglang_config="file")


def test_a_framework_without_the_seam_is_refused_in_the_driver(launch):
    with pytest.raises(qrefit.QrefitError, match=r"no miles\..*actor\.UpdateWeightFromTensor.* commit 31f1ca9"):
        launch(name="miles", actor={})


@pytest.fixture
def launch_with_protocol(launch, monkeypatch):
    actor = {"WeightUpdater": weight_updaters.plant_updater(monkeypatch), "forward_only": None, "train": None}
    return lambda **arguments: launch(name="miles", actor=actor, **arguments)


def test_a_miles_with_a_protocol_needs_its_factory(launch_with_protocol, monkeypatch):
    args = launch_with_protocol(offload_train=True, cluster_backend="ray", deploy_component="all")
    assert args.sglang_custom_weight_loader
    frameworks.plant(monkeypatch, "miles", f"{weight_updaters.PACKAGE}.updater")
    with pytest.raises(qrefit.QrefitError, match=r"updater\.get_weight_transfer_protocol"):
        launch_with_protocol()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"cluster_backend": "kubernetes"}, "--cluster-backend kubernetes"),
        ({"deploy_component": "trainer"}, "--deploy-component trainer"),
        ({"sglang": object()}, "freezes its engines' arguments"),
    ],
)
def test_a_miles_whose_processes_would_not_get_qrefit_s_arguments_is_refused(launch_with_protocol, arguments, named):
    with pytest.raises(qrefit.QrefitError, match=named):
        launch_with_protocol(**arguments)


def test_a_later_miles_resolves_its_groups_of_engines_itself(launch_with_protocol, monkeypatch):
    config = SimpleNamespace(models=[SimpleNamespace(server_groups=[group("prefill")], update_weights=True)])
    frameworks.plant(
        monkeypatch, "miles", "backends.sglang_utils.sglang_config", resolve_sglang_config=lambda _: config
    )
    assert launch_with_protocol(sglang_config="file").qrefit["split_roles"]


def test_a_script_that_never_parses_is_not_taken_for_a_success(monkeypatch, tmp_path):
    frameworks.plant(monkeypatch, "slime", "utils.arguments", parse_args=None)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "other.py").touch()
    with pytest.raises(qrefit.QrefitError, match="ran without qrefit"):
        importlib.import_module("qrefit.integrations.slime").main([str(tmp_path / "other.py")])
