"""What a save leaves behind when its process is killed."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch

import qrefit
from tests.tiny_models import tiny_model

FP8 = qrefit.Recipe("fp8")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def _save(model, folder, number, step):
    """Sends itself a signal when the files are written, or between the renames that replace an earlier save."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    owner = os if step == "fsync" else Path
    original = getattr(owner, step)

    def signalling(*arguments):
        setattr(owner, step, original)
        result = original(*arguments)
        os.kill(os.getpid(), number)
        return result

    setattr(owner, step, signalling)
    qrefit.save(model, FP8, folder)


@pytest.fixture
def model(tmp_path):
    model = tiny_model("llama")
    qrefit.save(model, FP8, tmp_path / "earlier")
    return model


def start(*arguments):
    process = multiprocessing.get_context("fork").Process(target=_save, args=arguments, daemon=True)
    process.start()
    return process


@pytest.mark.parametrize("step", ["fsync", "rename"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_save_leaves_nothing_or_the_next_clears_it(model, tmp_path, number, step):
    before = (tmp_path / "earlier/model.safetensors").stat().st_ino
    process = start(model, tmp_path / "earlier", number, step)
    process.join(120)
    assert process.exitcode == -number
    assert (os.listdir(tmp_path) == ["earlier"]) == (number == signal.SIGTERM)
    qrefit.save(model, FP8, tmp_path / "later")
    assert sorted(os.listdir(tmp_path)) == ["earlier", "later"]
    assert (tmp_path / "earlier/model.safetensors").stat().st_ino == before


def test_the_folder_of_a_save_that_still_runs_is_left_alone(model, tmp_path):
    process = start(model, tmp_path / "saved", signal.SIGSTOP, "fsync")
    try:
        os.waitpid(process.pid, os.WUNTRACED)
        qrefit.save(model, FP8, tmp_path / "saved")
        assert len(list(tmp_path.glob(".saved.*.partial/model.safetensors"))) == 1
        os.kill(process.pid, signal.SIGCONT)
        process.join(120)
    finally:
        process.kill()
    assert process.exitcode == 0 and sorted(os.listdir(tmp_path)) == ["earlier", "saved"]
    assert sorted(os.listdir(tmp_path / "saved")) == sorted(os.listdir(tmp_path / "earlier"))


def test_a_folder_without_a_lock_is_cleared_only_when_old_and_named_for_this_save(model, tmp_path):
    fresh, old, foreign = (tmp_path / f".{name}.partial" for name in ("new.0123abcd", "new.4567abcd", "x.4567abcd"))
    for folder in (fresh, old, foreign):
        folder.mkdir()
        if folder != fresh:
            os.utime(folder, (0, 0))
    qrefit.save(model, FP8, tmp_path / "new")
    assert (fresh.exists(), old.exists(), foreign.exists()) == (True, False, True)
