"""qrefit goes into environments whose versions an engine and a framework have chosen."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("host", ["sglang", "verl"])
def test_every_version_that_a_host_pins_is_accepted(host):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    ours = {each.name: each.specifier for each in listed}
    pins = [
        (name, clause.version)
        for theirs in map(Requirement, importlib.metadata.requires(host))
        for clause in theirs.specifier
        if (name := canonicalize_name(theirs.name)) in ours and clause.operator == "=="
    ]
    assert "transformers" in dict(pins)
    assert not [(name, version) for name, version in pins if version not in ours[name]]


def pip(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "pip", "--quiet", *arguments], check=True, stdout=subprocess.PIPE
    ).stdout


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_changes_no_installed_package(source, tmp_path):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, target)
        (target,) = tmp_path.glob("*.whl")
    report = json.loads(pip("install", "--dry-run", "--report", "-", target))
    assert [each["metadata"]["name"] for each in report["install"]] == ["qrefit"]
