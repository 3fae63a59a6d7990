"""Writes the checkpoints, starts the three engines side by side, and collects what they saw."""

import contextlib
import json
import os
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qrefit._errors import QrefitError, RecipeError
from qrefit._export.checkpoint import write_checkpoint
from qrefit._manifest import Manifest
from qrefit._manifest.locate import model_config
from qrefit._recipe import Recipe
from qrefit._selftest.engine import Engine
from qrefit._selftest.judge import Check, judge
from qrefit._selftest.model import CONFIG, write_model
from qrefit._selftest.shrink import shrunken

LOG_LINES = 60


@dataclass(frozen=True)
class Outcome:
    """The result of a self-test."""

    passed: bool
    device: str
    model: str  # The architecture.
    recipe: dict[str, Any]
    backends: dict[str, str]
    sync_seconds: float  # The median.
    checks: list[Check]
    usage: list[list[dict[str, int]]]  # Before and after the further syncs: each rank's, then the trainer's.


class EngineFailed(QrefitError):
    """An engine of the self-test gave no result. `log` is the end of its output."""

    def __init__(self, message: str, log: Path) -> None:
        super().__init__(message)
        self.log = log.read_text(errors="replace").splitlines()[-LOG_LINES:]


def run_selftest(
    engine: Engine,
    recipe: Recipe,
    server_args: Mapping[str, Any],
    *,
    model: str | None = None,
    syncs: int = 0,
    timeout: float = 1800,
    logs: Path | None = None,
) -> Outcome:
    """`model` is a folder or hub id, of which only the configuration is read."""
    if recipe.frozen or server_args.keys() & {"model_path", "model", "load_format"}:
        raise RecipeError(
            "The self-test loads and sends random weights. Leave out frozen and --load-format, and name a model with "
            "--model."
        )
    cpu = engine.is_on_cpu(server_args)
    flags = engine.small(cpu=cpu) | dict(server_args)
    revision = flags.pop("revision", None)  # The model's. Its random copy has none.
    config = CONFIG
    if model is not None:
        config = shrunken(model_config(model, revision), max(flags.get(engine.ranks_flag) or 1, 1))

    with tempfile.TemporaryDirectory(prefix="qrefit-selftest-") as scratch, contextlib.ExitStack() as engines:
        root, log_folder = Path(scratch), logs or Path(scratch)
        log_folder.mkdir(parents=True, exist_ok=True)
        for seed, name in enumerate("AB"):
            write_model(config, root / name, seed)
        launch = engine.launch(root / "A", recipe, flags)

        def start(name: str, *task: Any) -> subprocess.Popen[bytes]:
            order = engine, "cpu" if cpu else "cuda", *task
            return engines.enter_context(_worker(engine, root / f"{name}.order", order, log_folder / f"{name}.log"))

        workers = {"refitted": start("refitted", launch.arguments, [str(root / "B"), str(root / "A")], syncs)}
        for name in "AB":
            cold = root / f"cold-{name}"
            write_checkpoint(root / name, launch.recipe, cold, launch.dialect)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They would be the same as the first engine's.
                workers[cold.name] = start(cold.name, engine.launch(cold, launch.recipe, flags).arguments, [], 0)
        _wait(workers, root, log_folder, timeout)
        live, cold_a, cold_b = (json.loads((root / f"{name}.json").read_text()) for name in workers)

    routed = model is not None and any(entry.role == "expert" for entry in Manifest.resolve(config, Recipe()).entries)
    checks = judge(live, cold_a["states"][0], cold_b["states"][0], syncs, routed=routed)
    return Outcome(
        passed=all(check.passed for check in checks),
        device="CPU" if cpu else torch.cuda.get_device_name(),
        model=str(config.get("model_type")),
        recipe=launch.recipe._to_dict(),
        backends=launch.backends,
        sync_seconds=statistics.median(live["seconds"]),
        checks=checks,
        usage=live.get("usage", []),
    )


@contextlib.contextmanager
def _worker(engine: Engine, file: Path, order: tuple[Any, ...], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    file.write_bytes(pickle.dumps(order))
    environment = os.environ | engine.environment(file)
    command = [sys.executable, "-m", f"{__package__}.worker", str(file)]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait(workers: Mapping[str, subprocess.Popen[bytes]], root: Path, logs: Path, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while running := [name for name, process in workers.items() if not _finished(name, process, root, logs)]:
        if time.monotonic() > deadline:
            message = f"The engine {running[0]} did not finish in {timeout:g} s. Raise --timeout if it was compiling."
            raise EngineFailed(message, logs / f"{running[0]}.log")
        time.sleep(0.2)


def _finished(name: str, process: subprocess.Popen[bytes], root: Path, logs: Path) -> bool:
    if process.poll() is not None and not (root / f"{name}.json").exists():
        message = f"The engine {name} ended with status {process.returncode}. --logs FOLDER keeps all of its output."
        raise EngineFailed(message, logs / f"{name}.log")
    return process.returncode is not None
