import json

import pytest
from typer.testing import CliRunner

from qrefit._bench import kernels, sync
from qrefit._bench.model import Shape
from qrefit._cli import app


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setattr(kernels, "CPU_WORKLOADS", (kernels.Workload(2, 128, 128),))
    monkeypatch.setattr(sync, "base_shape", lambda device: Shape(1, 16, 32, 128))
    monkeypatch.setattr(sync, "REST_SECONDS", 0)


def test_every_part_measures_what_it_names():
    result = CliRunner().invoke(app, ["bench", "--cpu", "--format", "MXFP4", "--json"])
    found = json.loads(result.stdout)
    assert [row["experts"] for row in found["sync"]] == ["separate", "stacked"]
    few, many, deep = found["growth"]
    assert (many["experts"], deep["layers"]) == (16 * few["experts"], 10 * many["layers"])
    assert many["MB"] == pytest.approx(few["MB"], rel=0.01)
    assert 0 < found["delta"][0]["% changed"] < 10 and found["kernels"][0]["format"] == "mxfp4"


def test_a_table_and_a_mistake():
    assert "% of copy" in CliRunner().invoke(app, ["bench", "kernels", "--cpu"]).stdout
    result = CliRunner().invoke(app, ["bench", "--format", "int3"])
    assert result.exit_code == 1 and "int3" in result.stderr
