"""Reads the commands of docs/tutorial.md."""

import re
import shlex
from pathlib import Path

TEXT = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
MODEL, URL = "Qwen/Qwen3-0.6B", "http://127.0.0.1:30000"


def commands():
    """Each command that is shown with its output, and that output. In it, three dots stand for any text."""
    consoles = re.findall(r"```console\n(.*?)```", TEXT, re.DOTALL)
    return [step.split("\n", 1) for console in consoles for step in re.split(r"(?m)^\$ ", console)[1:]]


def serve_arguments(folder):
    """Those of its `qrefit serve`, with a model and a format that SGLang runs on a CPU. A later --port wins."""
    (line,) = re.findall(r"(?m)^qrefit serve (.*)", TEXT)
    return shlex.split(line.replace(MODEL, shlex.quote(str(folder))).replace("--linear fp8", "--moe mxfp4"))
