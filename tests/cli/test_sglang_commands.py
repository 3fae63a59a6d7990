"""Mistakes in `serve`, `push`, `verify` and `selftest` that show before an engine is needed."""

import socket

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from qrefit._cli import app


def fails(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("command", [["serve", "model"], ["selftest"]])
def test_says_that_sglang_is_missing(monkeypatch, command):
    monkeypatch.setattr("qrefit.engines.sglang._flags.installed_version", lambda: None)
    assert "pip install sglang" in fails(*command, "--moe", "mxfp4", "--tp-size", "2")


def test_selftest_reads_the_configuration_of_the_revision(monkeypatch):
    asked = []

    def download(model, name, revision=None):
        asked.append((model, name, revision))
        raise FileNotFoundError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("qrefit.engines.sglang._flags.installed_version", lambda: "1.0.1")
    # SGLang's own parser reads these flags.
    monkeypatch.setattr(
        "qrefit.engines.sglang._flags.parse_flags", lambda flags: {"device": "cpu", "revision": flags[1]}
    )
    assert "revision 'v2'" in fails("selftest", "--model", "org/model", "--revision", "v2")
    assert asked == [("org/model", "config.json", "v2")]


def test_a_flag_is_not_taken_for_the_model():
    assert "model goes before" in fails("serve", "--port", "30000", "model")


@pytest.mark.parametrize("command", ["push", "verify"])
def test_names_a_missing_checkpoint_and_a_server_that_is_down(tmp_path, command):
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_but_deaf.getsockname()[1]}"
        assert "[none]" in fails(command, tmp_path / "[none]", url)
        save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
        assert url in fails(command, tmp_path, url)
