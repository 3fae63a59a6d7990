"""The commands of docs/tutorial.md, as they stand there, print what it says."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import trl

from qrefit._cli import main
from tests.sglang.servers import KEY
from tests.trl import tutorial

ROOT = Path(__file__).parents[2]
PLAN, WITH_QAT, WITHOUT_QAT, ON_A_SERVER, STATUS = tutorial.commands()
K3_PROMISED = 0.01


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, which spares its imports, and compares its output. Returns each step's k3."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(command, expected):
        program, *arguments = shlex.split(command)
        capsys.readouterr()
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        else:
            monkeypatch.setattr(sys, "argv", [program, *arguments])
            with pytest.raises(SystemExit) as exited:
                main()
            assert not exited.value.code
        output = capsys.readouterr().out
        assert re.fullmatch(".*".join(map(re.escape, steady(expected).split("..."))), steady(output), re.DOTALL), output
        return [float(each) for each in re.findall(r"k3 (\S+)", output)]

    return run


def steady(text):
    """Without what varies between machines and terminals."""
    return "".join(re.sub(r"(reward|k3) [\d.]+", r"\1", text).split())


def test_it_installs_the_trl_that_is_tested():
    assert "'trl=={}.{}.*'".format(*trl.__version__.split(".")) in tutorial.TEXT


@pytest.mark.pretrained
def test_the_plan(run):
    run(*PLAN)


@pytest.mark.pretrained
def test_training_with_qat(run):
    assert f"below {K3_PROMISED}" in tutorial.TEXT and max(run(*WITH_QAT)) < K3_PROMISED


@pytest.mark.pretrained
@pytest.mark.sweep
def test_training_without_qat(run):
    assert sum(run(*WITHOUT_QAT)) / 3 > K3_PROMISED


def test_training_on_a_server(run, server, folder, monkeypatch):
    """The `server` fixture has run the tutorial's `qrefit serve`."""
    monkeypatch.setenv("QREFIT_API_KEY", KEY)
    for step in (ON_A_SERVER, STATUS):
        run(*(each.replace(tutorial.MODEL, str(folder)).replace(tutorial.URL, server.url) for each in step))
