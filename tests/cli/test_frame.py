"""What all commands share."""

import logging
import subprocess
import sys
import warnings

import pytest
import typer
from typer.testing import CliRunner

from qrefit import QrefitError, Recipe
from qrefit._cli.options import build_recipe
from qrefit._cli.reporting import reported


def run(command):
    app = typer.Typer()
    app.command()(reported(command))
    return CliRunner().invoke(app, [])


def test_help_does_not_wait_for_torch():
    code = "import atexit, sys, qrefit._cli; atexit.register(lambda: print('torch' in sys.modules)); qrefit._cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True)
    assert "demo" in done.stdout
    assert done.stdout.split()[-1] == "False"


@pytest.mark.parametrize("kind", [QrefitError, PermissionError])
def test_a_mistake_is_one_line_of_plain_text(kind):
    def command():
        raise kind("[/bold] :smile: \x1b[2J\n" + "x" * 300)

    result = run(command)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr == "error: [/bold] :smile: \\x1b[2J " + "x" * 300 + "\n"


def test_a_bug_keeps_its_traceback():
    def command():
        raise KeyError("bug")

    assert isinstance(run(command).exception, KeyError)


def test_warnings_are_one_line_each_on_stderr():
    def command():
        warnings.warn("first\n[red]", stacklevel=1)
        warnings.warn("first\n[red]", stacklevel=2)
        logging.getLogger("qrefit").warning("second %s", "one")

    result = run(command)
    assert (result.exit_code, result.stdout, result.stderr) == (0, "", "warning: first [red]\nwarning: second one\n")


def test_options_are_laid_over_the_file(tmp_path):
    file = tmp_path / "recipe.yaml"
    file.write_text("linear: fp8\nmoe: fp8\nignore: [o_proj]\nactivations: false\n")
    recipe = build_recipe(file, "None", "MXFP4", ["mlp"], ["visual"], "floor")
    assert recipe == Recipe(None, "mxfp4", ["o_proj", "mlp"], scale_rule="floor", activations=False, frozen=["visual"])


def test_a_default_gives_way_to_any_format():
    default = Recipe("mxfp8", "mxfp8")
    assert build_recipe(None, None, None, ["mlp"], default=default) == Recipe("mxfp8", "mxfp8", ["mlp"])
    assert build_recipe(None, None, "nvfp4", default=default) == Recipe(None, "nvfp4")
