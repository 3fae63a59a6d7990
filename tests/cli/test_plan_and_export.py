import json

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

import qrefit
from qrefit._cli import app
from qrefit._transport.memory import with_room
from tests.tiny_models import FAMILIES, tiny_config, tiny_model


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def stored_bytes(folder):
    return sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_needs_only_the_configuration_and_names_each_tensor_once(family, tmp_path):
    tiny_config(family, num_hidden_layers=12).save_pretrained(tmp_path)
    groups = json.loads(run("plan", tmp_path, "--linear", "fp8", "--moe", "nvfp4", "--json").stdout)["groups"]
    names = [name for group in groups for name in group["names"]]
    assert len(groups) <= 12 and len(names) == len(set(names)) > 100


def test_the_plans_memory_is_what_a_delta_link_holds(tmp_path):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    costs = {
        cost["mode"]: cost for cost in json.loads(run("plan", tmp_path, "--moe", "mxfp4", "--json").stdout)["memory"]
    }
    engine = qrefit.EmbeddedEngine(tmp_path, qrefit.Recipe(moe="mxfp4"), device="cpu")
    with qrefit.connect(engine, delta=True) as link:
        link.sync(model)
        outlet = link._parts.outlet
        image, buckets = outlet._image[1], list(outlet._buffers)
        held = sum(len(parcel.data) for parcel in engine._qrefit._rank._keeper.parcels())
    lane = 2 * with_room(max(len(parcel.data) for parcel in image.rounds))  # An engine in this process needs none.
    assert costs["delta"]["engine_bytes"] == held and costs["block"]["engine_bytes"] == 0
    assert costs["delta"]["trainer_bytes"] == image.nbytes + lane and not buckets
    assert costs["staged"]["trainer_bytes"] == lane


def test_the_plans_traffic_is_what_one_rank_receives(tmp_path):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    assert "traffic" not in json.loads(run("plan", tmp_path, "--moe", "mxfp4", "--json").stdout)
    plan = json.loads(run("plan", tmp_path, "--moe", "mxfp4", "--link-gbps", 8, "--json").stdout)
    with qrefit.connect(qrefit.EmbeddedEngine(tmp_path, qrefit.Recipe(moe="mxfp4"), device="cpu")) as link:
        report = link.sync(model)
    traffic = plan["traffic"]
    assert traffic["sent"] == traffic["received"] == [plan["bytes_after"]]
    assert traffic["received"] == pytest.approx([report.bytes_sent], rel=0.01)
    assert traffic["seconds"] == pytest.approx(plan["bytes_after"] / 1e9)


def test_ranks_share_out_the_traffic_and_replicas_add_none(tmp_path):
    tiny_config("qwen3_moe").save_pretrained(tmp_path)
    options = ("plan", tmp_path, "--moe", "mxfp4", "--trainer-ranks", 4, "--tp-size", 2, "--ep-size", 2)
    one, many = (json.loads(run(*options, "--replicas", count, "--json").stdout) for count in (1, 32))
    sent, received, size = one["traffic"]["sent"], one["traffic"]["received"], one["bytes_after"]
    assert sent == pytest.approx([size / 4] * 4, rel=0.1) and received == pytest.approx([size / 2] * 2, rel=0.1)
    assert many["traffic"]["sent"] == sent and many["traffic"]["received"] == received * 32
    assert one["traffic"]["seconds"] is None
    text = run(*options, "--replicas", 32, "--link-gbps", 0.1).stdout
    assert all(part in text for part in ("Median", "rank 3", "At 0.1 Gbit/s", "estimate", "bytes_by_rank"))
    assert "rank 4" not in text


def test_the_plan_groups_alike_layers_and_prints_patterns_as_text(tmp_path):
    tiny_config("qwen3_moe", num_hidden_layers=6).save_pretrained(tmp_path)
    options = ("plan", tmp_path, "--moe", "mxfp4", "--ignore", r"re:[a-z]+\.layers\.2\.")
    groups = {group["layers"]: group for group in json.loads(run(*options, "--json").stdout)["groups"]}
    experts = groups["model.layers.{0-1,3-5}.mlp.experts.{0-3}.{gate_proj,up_proj,down_proj}"]
    assert (experts["format"], experts["tensors"]) == ("mxfp4", 60)
    assert (experts["bytes_before"], experts["bytes_after"]) == (60 * 256 * 512, 60 * 256 * (128 + 8))
    text = run(*options).stdout
    assert all(part in text for part in ("re:[a-z]+", "mxfp4", "router", "7.9 MB", "2.1 MB"))


def test_export_writes_the_bytes_that_the_plan_promised(tmp_path):
    tiny_model("granitemoe").save_pretrained(tmp_path / "source")
    options = ("--linear", "MXFP8", "--moe", "nvfp4", "--json")
    planned = json.loads(run("plan", tmp_path / "source", *options).stdout)
    written = json.loads(run("export", tmp_path / "source", tmp_path / "saved", *options).stdout)
    assert planned["bytes_before"] == written["bytes_before"] == stored_bytes(tmp_path / "source")
    assert planned["bytes_after"] == written["bytes_after"] == stored_bytes(tmp_path / "saved")
    assert "8 matrices" in run("export", tmp_path / "source", tmp_path / "saved", "--linear", "fp8").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan ./absent", "There is no folder"),
        ("plan model --linear int3", "no format"),
        ("plan model --linear fp8 --ignore q_proj", "engines fuse them"),
        ("plan model --recipe verl.yaml", "cover different layers"),
        ("plan model --trainer-ranks 0", "--trainer-ranks is 0. Give a number from 1 to 4096"),
        ("plan model --tp-size 5000", "from 1 to 4096"),
        ("plan model --tp-size 2 --replicas 4096", "at most 4096"),
        ("plan model --tp-size 4 --ep-size 3", "does not divide"),
        ("plan model --linear fp8 --tp-size 64", "cuts fp8's blocks"),
        ("plan model --link-gbps 0", "Gbit/s"),
        ("plan model --link-gbps nan", "Gbit/s"),
        ("export model out", "No format is chosen"),
        ("export model out --linear fp8 --dialect gguf", "no dialect"),
        ("export model out --linear fp8", "no .safetensors weights"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_config("llama").save_pretrained("model")
    verl = {"rollout": {"quantization": "fp8"}, "actor": {"qat": {"enable": True, "mode": "mxfp8"}}}
    (tmp_path / "verl.yaml").write_text(json.dumps({"actor_rollout_ref": verl}))
    result = run(*arguments.split())
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1 and message in line
    assert not (tmp_path / "out").exists()
