import json
import shutil

import pytest
import yaml
from typer.testing import CliRunner

from qrefit._cli import app
from tests.tiny_models import tiny_model


def run(folder, *options, prompts=None):
    sizes = ["--sequences", "16", "--max-tokens", "8", "--device", "cpu"]
    arguments = [folder, "--prompts", prompts or folder / "prompts.jsonl", *sizes, *options]
    return CliRunner().invoke(app, ["mismatch", *map(str, arguments)], catch_exceptions=False)


def test_qat_closes_most_of_every_recipes_mismatch(moe_folder, tmp_path):
    pytest.importorskip("matplotlib")
    report = json.loads(run(moe_folder, "--json", "--plot", tmp_path / "k3.PNG").stdout)
    results = {result["name"]: result for result in report["recipes"]}
    fp4 = [f"{format} experts{kernel}" for format in ("mxfp4", "nvfp4") for kernel in ("", ", weight-only")]
    assert list(results) == ["fp8", "mxfp8", *fp4]
    assert report["floor"]["with_qat"] is None
    stored = (moe_folder / "model.safetensors").stat().st_size
    assert 0 < stored - report["floor"]["weight_bytes"] < 10_000
    for result in results.values():
        plain, matched = result["without_qat"], result["with_qat"]
        assert plain["low"] < plain["k3"] < plain["high"]
        assert plain["k3"] > 3 * max(matched["k3"], report["floor"]["without_qat"]["k3"])
        assert plain["rerouted"] > matched["rerouted"]
        assert result["weight_bytes"] < 0.7 * stored
    assert (tmp_path / "k3.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory, moe_folder):
    """A dense model in which the second block's down projection outweighs all else."""
    folder = tmp_path_factory.mktemp("lopsided")
    model = tiny_model("llama")
    model.model.layers[1].mlp.down_proj.weight.data *= 30
    weight = model.model.layers[1].mlp.down_proj.weight.data
    # An outlier in each block takes the scale, and the input that it multiplies is zero.
    weight[:, ::32] = 30
    model.model.layers[1].mlp.up_proj.weight.data[::32] = 0
    model.lm_head.weight.data *= 4
    model.save_pretrained(folder)
    shutil.copy(moe_folder / "prompts.jsonl", folder)
    return folder


def test_by_layer_finds_the_harmful_layer_and_its_list_works_as_a_recipe(lopsided, tmp_path):
    result = run(lopsided, "--linear", "mxfp4", "--by-layer")
    assert result.exit_code == 0
    listed = result.stdout[result.stdout.index("ignore:") :]
    assert yaml.safe_load(listed) == {"ignore": ["model.layers.1.mlp.down_proj"]}
    (tmp_path / "recipe.yaml").write_text(f"linear: mxfp4\n{listed}")
    before, after = (
        json.loads(run(lopsided, *options, "--json").stdout)["recipes"][0]["without_qat"]["k3"]
        for options in (["--linear", "mxfp4"], ["--recipe", tmp_path / "recipe.yaml"])
    )
    assert after < before / 2


def test_a_tighter_target_ignores_more_and_keeps_the_activation_scales(moe_folder):
    def advice(target):
        report = json.loads(run(moe_folder, "--linear", "nvfp4", "--target-k3", target, "--json").stdout)
        assert len(report["layers"]) == 4 and report["advice"]["met"]
        assert report["advice"]["result"]["without_qat"]["k3"] <= target
        return report["advice"], report["recipes"][0]["without_qat"]["k3"]

    loose, whole = advice(100)
    tight, _ = advice(whole / 3)
    assert loose["ignore"] == [] and tight["ignore"]
    assert tight["result"]["weight_bytes"] > loose["result"]["weight_bytes"]


def test_a_target_under_the_floor_is_reported_as_missed(moe_folder):
    result = run(moe_folder, "--moe", "mxfp4", "--target-k3", "1e-30", "--sequences", "64")
    assert result.exit_code == 1 and "No list was found" in result.stdout


@pytest.mark.parametrize(
    "options, message",
    [
        (["--by-layer"], "need one recipe"),
        (["--moe", "fp8", "--target-k3", "nan"], "above 0"),
        (["--sync"], "there is no --url"),
        (["--url", "nowhere", "--moe", "fp8"], "under its own recipe"),
        (["--url", "nowhere"], "URL looks like"),
        (["--plot", "k3.docx"], ".png, .svg or .pdf"),
        (["--plot", "no/such/folder/k3.png"], "Cannot write"),
        (["--max-tokens", "600"], "line 1 has 3 tokens, and 600 more"),
        (["--moe", "fp8", "--ignore", "experts"], "would quantize no layer"),
    ],
)
def test_a_mistake_ends_in_one_line(moe_folder, options, message):
    result = run(moe_folder, *options)
    assert result.exit_code == 1 and message in result.stderr and not result.stdout


@pytest.mark.parametrize("line, message", [("Hello", "no usable tokenizer"), ('{"input_ids": [256]}', "0 to 255")])
def test_prompts_that_the_model_cannot_take(moe_folder, tmp_path, line, message):
    (tmp_path / "prompts.txt").write_text(line)
    result = run(moe_folder, prompts=tmp_path / "prompts.txt")
    assert result.exit_code == 1 and message in result.stderr
