"""Layers that stay in full precision whatever the recipe says."""

import json

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama
from typer.testing import CliRunner

import qrefit
from qrefit import EmbeddedEngine, Recipe
from qrefit._cli import app
from qrefit.engines.sglang import launch_args
from tests.tiny_models import tiny_config, tiny_model
from tests.trainers import logprobs, tokens

SMALL = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "dtype": "bfloat16"}
JAMBA = SMALL | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_dt_rank": 32}


def plan(folder, format):
    """Each module's format and the reason for it."""
    groups = json.loads(CliRunner().invoke(app, ["plan", str(folder), "--linear", format, "--json"]).stdout)["groups"]
    return {name.removesuffix(".weight"): (each["format"], each["reason"]) for each in groups for name in each["names"]}


@pytest.mark.parametrize(
    ("family", "settings", "format", "module", "reason"),
    [
        ("glm_moe_dsa", {}, "fp8", "indexer.weights_proj", "engines build it unquantized"),
        ("glm_moe_dsa", {}, "fp8", "indexer.wk", None),
        ("deepseek_v32", {}, "mxfp8", "indexer.wk", "only in block FP8"),
        ("deepseek_v4", {"num_hidden_layers": 4}, "fp8", "indexer.weights_proj", "engines build it unquantized"),
        ("deepseek_v4", {"num_hidden_layers": 4}, "fp8", "compressor.wgate", "engines build it unquantized"),
        ("qwen3_next", {}, "fp8", "in_proj_ba", "sections of 32 rows are smaller than fp8's blocks"),
        ("qwen3_next", {}, "mxfp8", "in_proj_ba", None),
        ("qwen3_5_text", {}, "fp8", "in_proj_a", "sections of 32 rows"),
        ("doge", {"is_moe": True}, "fp8", "router_gate", "router"),
        ("nemotron_h", {}, "fp8", "mixer.out_proj", None),
    ],
)
def test_the_plan_says_what_stays_wide(tmp_path, family, settings, format, module, reason):
    transformers.AutoConfig.for_model(family, **{"num_hidden_layers": 2} | settings).save_pretrained(tmp_path)
    [(chosen, why)] = {choice for name, choice in plan(tmp_path, format).items() if name.endswith(module)}
    assert (chosen is None and reason in why) if reason else chosen == format


class Unseen(modeling_llama.LlamaMLP):
    """No name here says what its layer does."""

    def __init__(self, config):
        super().__init__(config)
        self.num_experts = 32
        self.first, self.second, self.third, self.fourth = (nn.Linear(256, 32, bias=False) for _ in range(4))
        self.last = nn.Linear(32, 256, bias=False)

    def pick(self, scores):
        return torch.topk(scores.sigmoid() + 1, 2).indices

    def forward(self, x):
        scores = self.first(x.to(self.fourth.weight.dtype))
        chosen = self.pick(scores.float())
        scores = self.fourth(x)
        x = x + self.last(scores.scatter(-1, chosen, 0) * (x @ self.second.weight.T))
        if self.training:
            return fused_kernel(x, self.third.weight)
        return x * self.third(x).sum(-1, keepdim=True)


def fused_kernel(x, weight):
    return x * nn.functional.linear(x, weight).sum(-1, keepdim=True)


def test_layers_are_known_by_what_the_model_does_with_them(monkeypatch):
    monkeypatch.setattr(modeling_llama, "LlamaMLP", Unseen)
    model = tiny_model("llama", num_hidden_layers=1)
    exported = dict(qrefit.export(model, Recipe("mxfp8")))
    layers = ("first", "second", "third", "fourth", "last")
    wide = [name for name in layers if exported[f"model.layers.0.mlp.{name}.weight"].dtype == torch.bfloat16]
    assert wide == ["first", "second"]
    qrefit.enable_qat(model, Recipe("mxfp8"))
    assert torch.equal(logprobs(model.eval(), tokens()), logprobs(model.train(), tokens()))
    assert all(module.training for module in model.modules())


def test_jambas_qat_is_its_engine(tmp_path):
    torch.manual_seed(0)
    config = transformers.JambaConfig(**JAMBA, use_mamba_kernels=False, initializer_range=0.2)
    model, recipe = transformers.JambaForCausalLM(config).bfloat16().eval(), Recipe("mxfp8")
    model.save_pretrained(tmp_path)
    qrefit.enable_qat(model, recipe)
    assert torch.equal(logprobs(model, tokens()), EmbeddedEngine(tmp_path, recipe, device="cpu").logprobs(tokens()))


def test_a_checkpoint_that_holds_such_a_layer_quantized_keeps_it_so(tmp_path, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr("qrefit._manifest.choice.why_wide", lambda entry, format: None)
        qrefit.save(tiny_model("qwen3_5_moe"), Recipe("fp8"), tmp_path)
    assert plan(tmp_path, "fp8")["model.language_model.layers.0.linear_attn.in_proj_a"] == ("fp8", "projection")
    engine, model = EmbeddedEngine(tmp_path, Recipe("fp8"), device="cpu"), tiny_model("qwen3_5_moe", 1)
    with qrefit.connect(engine) as link:
        qrefit.enable_qat(model, link.recipe)
        link.sync(model)
    assert torch.equal(engine.logprobs(tokens()), logprobs(model, tokens()))


@pytest.mark.parametrize(
    ("config", "format", "remedy"),
    [
        (lambda: transformers.Qwen3NextConfig(num_hidden_layers=4), "fp8", None),
        (lambda: transformers.Qwen3NextConfig(num_hidden_layers=4), "nvfp4", "self_attn.[qkv]_proj"),
        (lambda: tiny_config("qwen3_5_moe"), "fp8", None),
        (lambda: transformers.OlmoConfig(num_hidden_layers=1), "fp8", "self_attn"),
        (lambda: transformers.NemotronHConfig(mamba_num_heads=64), "fp8", "in_proj"),
        (lambda: transformers.Phi3Config(num_hidden_layers=1, num_key_value_heads=2), "fp8", "qkv_proj"),
    ],
)
def test_sglang_is_launched_only_with_layers_that_it_can_build(tmp_path, config, format, remedy):
    config().save_pretrained(tmp_path)
    if remedy:
        with pytest.warns(UserWarning, match="stay in full precision"):
            by_itself = launch_args(tmp_path, Recipe(format), capability=(9, 0))
    arguments = launch_args(tmp_path, Recipe(format, ignore=remedy), capability=(9, 0))
    if remedy:
        ours, theirs = (json.loads(each["json_model_override_args"]) for each in (by_itself, arguments))
        assert ours["quantization_config"] == theirs["quantization_config"]
        assert ours["qrefit"]["digest"] == theirs["qrefit"]["digest"]
    assert remedy or "layers.0.linear_attn.in_proj_ba" in arguments["json_model_override_args"]
