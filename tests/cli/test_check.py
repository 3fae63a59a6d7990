"""`qrefit check`. tests/sglang runs it on a real server."""

import json

from typer.testing import CliRunner

import qrefit
from qrefit._cli import app
from tests.http_engine import serving
from tests.tiny_models import tiny_model


def run(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


def test_the_status_says_whether_the_server_computes_the_checkpoint(tmp_path):
    served, other, recipe = tmp_path / "served", tmp_path / "other", qrefit.Recipe("fp8")
    tiny_model("llama").save_pretrained(served)
    tiny_model("llama", hidden_act="gelu").save_pretrained(other)
    qrefit.save(served, recipe, tmp_path / "fp8")
    qrefit.save(served, qrefit.Recipe("mxfp8"), tmp_path / "mxfp8")
    with serving(qrefit.EmbeddedEngine(served, recipe, device="cpu")) as server:
        right = run(served, server.url)
        assert right.exit_code == 0 and "k3 is" in right.stdout
        wrong = run(other, server.url, "--json")
        assert wrong.exit_code == 1
        report = json.loads(wrong.stdout)
        assert not report["passed"] and "softer activation function" in report["faults"] and report["k3"] > 0
        assert run(tmp_path / "fp8", server.url).exit_code == 0
        quantized = run(tmp_path / "mxfp8", server.url)
        assert quantized.exit_code == 1 and "Give the BF16 checkpoint" in quantized.stderr
