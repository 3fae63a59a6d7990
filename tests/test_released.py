"""Calls and flags that have been released keep working. Lines may be added here, and none changed."""

import dataclasses
import inspect
import json
import pkgutil

import pytest
import torch
import typer

import qrefit
from qrefit._cli import app
from tests import refit

CALLS = {
    "EmbeddedEngine": "model_id_or_folder, recipe, *, device=None",
    "EmbeddedEngine.generate": "self, input_ids, attention_mask=None, **options",
    "EmbeddedEngine.live_tensors": "self",
    "EmbeddedEngine.logprobs": "self, input_ids, attention_mask=None",
    "Link.add": "self, engine, *, api_key=None",
    "Link.check": "self, model, input_ids=None",
    "Link.close": "self",
    "Link.remove": "self, engine",
    "Link.status": "self",
    "Link.sync": "self, weights, *, version=None",
    "Link.sync_async": "self, weights, *, version=None",
    "Link.sync_lora": "self, weights, name, *, alpha=None",
    "Link.verify": "self, weights",
    "QuantizedTensor": "format, data, scale, global_scale=None",
    "QuantizedTensor.dequantize": "self, dtype=torch.float32",
    "Recipe": "linear=None, moe=None, ignore=(), *, scale_rule=None, activations=True, frozen=()",
    "Recipe.load": "path",
    "calibrate": "model, recipe, batches, *, group=None",
    "compat.quant_weights_by_name": "weights, quant_config, dtype=torch.bfloat16",
    "compat.should_quantize_param": "name",
    "connect": "engine, recipe=None, *, bucket_bytes=None, on_failure='rollback', in_flight='drain', staged=False, "
    "delta=False, group=None, api_key=None, rollback_on='auto', image_on='auto', transport='auto', lease_seconds=60",
    "disable_qat": "model",
    "enable_qat": "model, recipe, *, weight_only=(), config=None",
    "engines.sglang.launch_args": "model, recipe=None, *, capability=None, version=None, **server_args",
    "engines.vllm.launch_args": "model, recipe=None, **vllm_args",
    "export": "weights, recipe, *, dialect='compressed-tensors', config=None",
    "fake_quantize": "weight, format, *, scale_rule=None",
    "integrations.miles:main": "argv=None",
    "integrations.slime:main": "argv=None",
    "k3": "trainer_logprobs, rollout_logprobs, mask=None",
    "quantize": "weight, format, *, scale_rule=None",
    "save": "model, recipe, folder, *, dialect='compressed-tensors'",
}
# What later releases have added to those calls.
KEYWORDS = {"Recipe": "group_size=None", "connect": "drain_seconds=3600", "enable_qat": "merge_lora=True"}
RECIPE = "--recipe --linear --moe --ignore --scale-rule"
FLAGS = {
    "bench": "--format --cpu --layers --json",
    "check": "--api-key --device --json",
    "demo": f"{RECIPE} --frozen --model --steps --json",
    "export": f"{RECIPE} --frozen --dialect --json",
    "mismatch": f"{RECIPE} --frozen --weight-only --url --api-key --sync --prompts --raw --sequences --max-tokens "
    "--batch-size --seed --device --by-layer --target-k3 --plot --json",
    "plan": f"{RECIPE} --frozen --json",
    "push": "--api-key --json",
    "selftest": f"{RECIPE} --syncs --timeout --logs --json",
    "serve": f"{RECIPE} --frozen --engine",
    "status": "--api-key --json",
    "verify": "--api-key --json",
}
LATER_FLAGS = {
    "plan": "--engine --gpu --trainer-ranks --tp-size --ep-size --replicas --link-gbps",
    "selftest": "--model --engine",
}


def terms(function):
    """Each parameter's kind, default, and position if it has one."""
    return {
        each.name: (each.kind, each.default, place if each.kind is each.POSITIONAL_OR_KEYWORD else None)
        for place, each in enumerate(inspect.signature(function).parameters.values())
    }


@pytest.mark.parametrize("name", CALLS)
def test_a_call_only_gains_optional_arguments(name):
    released = terms(eval(f"lambda {CALLS[name]}, {KEYWORDS.get(name, '')}: None", {"torch": torch}))
    function = pkgutil.resolve_name(f"qrefit.{name}")
    assert released.items() <= terms(function).items()
    inspect.signature(function).bind(*(each for each, (*_, place) in released.items() if place is not None))


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    released = f"{FLAGS[command]} {LATER_FLAGS.get(command, '')}"
    assert set(released.split()) <= {flag for parameter in parameters for flag in parameter.opts}


def test_attributes_and_errors_stay():
    fields = {field.name for field in dataclasses.fields(qrefit.SyncReport)}
    assert {"version", "seconds", "pause_seconds", "bytes_sent", "phases", "transport", "rollback"} <= fields
    assert {"bytes_by_rank", "lanes"} <= fields and hasattr(qrefit.Link, "version")
    assert hasattr(qrefit.Link, "recipe") and hasattr(qrefit.EmbeddedEngine, "version")
    for error in (qrefit.EngineBlocked, qrefit.RecipeError, qrefit.SyncError):
        assert issubclass(error, qrefit.QrefitError)


def test_a_report_can_be_logged_as_json():
    with qrefit.connect(refit.engine()) as link:
        report = link.sync(refit.weights(1))
    assert json.loads(json.dumps(dataclasses.asdict(report)))["bytes_sent"] == report.bytes_sent
