"""Which verl jobs the plugin acts in, and what it refuses before a server starts."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout import get_rollout_class

import qrefit
from qrefit.integrations.verl._config import actors_recipe, link_options, recipe_of
from tests.sglang import verl_job

BLOCK = "rollout.quantization={linear: FP8, moe: fp8, ignore: [o_proj]}"


@pytest.fixture
def configured(checkpoints, monkeypatch):
    for name, value in verl_job.rank_environment(0, 1).items():
        monkeypatch.setenv(name, value)
    return lambda *overrides: verl_job.configuration(
        checkpoints("qwen3_moe")[0], "rollout.tensor_model_parallel_size=1", *overrides
    )


def adapter_of(config):
    rollout, model = (omega_conf_to_dataclass(section) for section in (config.rollout, config.model))
    return get_rollout_class("sglang")(config=rollout, model_config=model, device_mesh=None)


@pytest.mark.parametrize(("value", "owner"), [("null", "verl"), ("fp8", "verl"), ("MXFP8", "qrefit"), ("{}", "qrefit")])
def test_only_what_verl_refuses_goes_to_qrefit(configured, value, owner):
    config = configured(f"rollout.quantization={value}")
    server_class = verl_job.replica_of(config).server_class.__ray_actor_class__
    assert server_class.__module__.startswith(owner) and type(adapter_of(config)).__module__.startswith(owner)


def test_without_the_plugin_a_configured_job_stops(checkpoints):
    script = (
        "import asyncio, sys, types; from tests.sglang import verl_job as job;"
        "config = job.configuration(sys.argv[1], sys.argv[2], 'rollout.tensor_model_parallel_size=1');"
        "asyncio.run(job.launch(types.SimpleNamespace(), config))"
    )
    command = [sys.executable, "-c", script, checkpoints("qwen3_moe")[0], BLOCK]
    environment = os.environ | {"VERL_USE_EXTERNAL_PLUGINS": "none"}
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    # verl alone cannot even import 1.0.1.
    assert result.returncode and re.search("only support fp8|cannot import name 'set_prometheus", result.stderr)


def test_loading_the_plugin_imports_nothing_heavy():
    script = "import sys, qrefit.integrations.verl._plugin; assert not {'torch', 'sglang', 'verl'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["rollout.quantization={moee: fp8}"], "Did you mean `moe`"),
        (["rollout.quantization=awq"], "'awq', which is no format"),
        (["rollout.custom.qrefit.transport=shm"], "leaves the rollout to verl"),
        ([BLOCK, "rollout.custom.qrefit.transprt=shm"], "Did you mean `transport`"),
        ([BLOCK, "model.lora_rank=8", "rollout.checkpoint_engine.backend=qrefit"], "lora.merge=true"),
        ([BLOCK, "model.lora_rank=8", "rollout.custom.qrefit.check=true"], "served as an adapter"),
        ([BLOCK, "rollout.custom.qrefit.check=always"], "Give true or false"),
        ([BLOCK, "rollout.checkpoint_engine.backend=delta_sharded"], "complete sequence of buckets"),
    ],
)
def test_refusals(configured, overrides, reason):
    with pytest.raises(qrefit.RecipeError, match=reason):
        adapter_of(configured(*overrides))


def test_merged_lora_is_accepted(configured):
    merged = ["model.lora_rank=8", "model.lora.merge=true", "rollout.checkpoint_engine.backend=qrefit"]
    assert recipe_of(adapter_of(configured(BLOCK, *merged)).config) == qrefit.Recipe("fp8", "fp8", ["o_proj"])


def test_link_options(configured):
    overrides = ["rollout.checkpoint_engine.update_weights_bucket_megabytes=3", "rollout.custom.qrefit.in_flight=abort"]
    options = link_options(omega_conf_to_dataclass(configured(BLOCK, *overrides).rollout))
    assert options == {"on_failure": "block", "bucket_bytes": 3 << 20, "in_flight": "abort"}


def test_a_qat_block_must_cover_the_rollouts_layers(configured):
    from qrefit._manifest import Manifest

    config = configured(BLOCK, "actor.fsdp_config.qat.enable=true", "actor.fsdp_config.qat.mode=fp8")
    with pytest.raises(qrefit.RecipeError, match=r"cover different layers.*o_proj"):
        Manifest.resolve(config.model.path, recipe_of(config.rollout, config.actor))
    config = configured(BLOCK, "actor.fsdp_config.qat.enable=true")
    with pytest.raises(qrefit.RecipeError, match="nvfp4 in QAT"):
        Manifest.resolve(config.model.path, recipe_of(config.rollout, config.actor))


def test_the_mode_rollout_covers_dense_fp4(configured):
    config = configured("rollout.quantization=nvfp4", "actor.qat.enable=true", "actor.qat.mode=rollout")
    covered = recipe_of(config.rollout, config.actor)._qat
    assert (covered.linear, covered.moe) == ("nvfp4", "nvfp4")


@pytest.mark.parametrize(("mode", "activations"), [("w4a16", False), ("w4a4", True)])
@pytest.mark.parametrize("quantization", ["{}", "{linear: nvfp4, moe: nvfp4, ignore: [o_proj]}"])
def test_verls_own_modes_reach_the_servers(configured, mode, activations, quantization):
    qat = [f"actor.fsdp_config.qat.{each}" for each in ("enable=true", f"mode={mode}", "ignore_patterns=[o_proj]")]
    config = configured(f"rollout.quantization={quantization}", *qat)
    expected = qrefit.Recipe("nvfp4", "nvfp4", ["o_proj"], activations=activations)
    assert recipe_of(adapter_of(config).config) == actors_recipe(config.rollout, config.actor) == expected


def test_a_qat_block_that_the_servers_do_not_see(configured):
    qat = "actor.qat.enable=true", "actor.qat.mode=w4a16"
    config = configured("rollout.quantization=nvfp4", *qat)
    with pytest.warns(UserWarning, match="may round activations"):
        actors_recipe(config.rollout, config.actor)
    config = configured("rollout.quantization={}", *qat)
    with pytest.raises(qrefit.RecipeError, match="servers do not see"):
        actors_recipe(config.rollout, config.actor)


def test_the_documented_start_composes():
    from hydra import compose, initialize_config_module

    text = (Path(__file__).parents[2] / "docs" / "verl.md").read_text()
    overrides = re.findall(r"^ +'?(\+*actor_rollout_ref\.[^'\\\n]*[^'\\\n ])", text, re.MULTILINE)
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides).actor_rollout_ref
    recipe = recipe_of(omega_conf_to_dataclass(config.rollout), config.actor)
    assert recipe.moe == recipe._qat.moe == "fp8"
    section = yaml.safe_load(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])["actor_rollout_ref"]
    recipe = recipe_of(section["rollout"], section["actor"])
    assert recipe.moe == recipe._qat.moe == "mxfp4"
