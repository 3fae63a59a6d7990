"""Threads, forks, the cache on disk, other processors, and the way back to the definition."""

import functools
import multiprocessing
import sys
import threading

import pytest
import torch

import qrefit
from qrefit._formats import FORMATS, families
from qrefit._kernels import backends
from qrefit._kernels.cpu import compiler, launch
from tests.kernels.inputs import assert_same_bits, assert_same_quantized, every_value_in_blocks, weights


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(launch, "TASK_ELEMENTS", 1 << 13)
    monkeypatch.setattr(launch, "COPY_ELEMENTS", 1 << 18)


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Forgets what a process has loaded, and keeps kernels in `tmp_path`."""
    monkeypatch.setenv("QREFIT_CACHE", str(tmp_path))
    monkeypatch.setattr(launch, "_kernel", functools.cache(launch._kernel.__wrapped__))
    monkeypatch.setattr(launch, "_kernel_and_tiles", launch._kernel_and_tiles.__wrapped__)
    return launch._kernel.cache_clear


def check(name="mxfp4", weight=None):
    weight = weights(4, 64) if weight is None else weight
    assert_same_quantized(qrefit.quantize(weight, name), FORMATS[name].quantize(weight, FORMATS[name].rules[0]))


@pytest.mark.parametrize("name", families())
def test_threads_give_the_same_bytes(three_threads, name):
    check(name, weights(3, 130, 2208))
    check(name, weights(5, 320, 288).transpose(1, 2))


def share_work():
    """Passes only if three threads take part at once."""
    meeting, drain = threading.Barrier(3, timeout=30), launch._drain
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_drain", lambda pending: (meeting.wait(), drain(pending)))
        qrefit.quantize(torch.from_numpy(weights(1, 64, dtype=torch.float32).numpy().repeat(512, 0)), "mxfp8")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_work_after_a_fork(three_threads):
    share_work()
    child = multiprocessing.get_context("fork").Process(target=share_work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_second_start_compiles_nothing(restart, monkeypatch):
    check()
    restart()
    monkeypatch.setattr(compiler, "_compile", lambda text: pytest.fail("compiled again"))
    check()


def test_a_damaged_cache_is_replaced(restart, tmp_path):
    check()
    (path,) = (tmp_path / "kernels").iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    restart()
    check()
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_gives_one_warning(restart, tmp_path):
    (tmp_path / "kernels").write_text("not a folder")
    with pytest.warns(UserWarning, match="Set QREFIT_CACHE") as caught:
        check("mxfp4")
        check("fp8")
    assert len(caught) == 1


@pytest.mark.skipif("+avx2" not in compiler.FEATURES, reason="needs an x86 processor with AVX2")
@pytest.mark.parametrize("name", families())
def test_code_for_an_older_processor_gives_the_same_bytes(restart, monkeypatch, name):
    monkeypatch.setattr(compiler, "PROCESSOR", "haswell")
    monkeypatch.setattr(compiler, "FEATURES", "")
    weight = every_value_in_blocks()
    check(name, weight)
    assert_same_bits(qrefit.fake_quantize(weight, name), qrefit.quantize(weight, name).dequantize(weight.dtype))


def test_without_kernels_the_definition_serves_with_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, backends.MODULES["cpu"], None)
    monkeypatch.setattr(backends, "launcher", functools.cache(backends.launcher.__wrapped__))
    monkeypatch.setattr("qrefit._kernels.plain.CHUNK_ELEMENTS", 1 << 14)
    with pytest.warns(UserWarning, match="on cpu in plain PyTorch, because the kernels cannot be loaded") as caught:
        for name in families():
            check(name, weights(2, 300, 96))
            check(name, weights(7, 50, 96))
    assert len(caught) == 1


def test_without_llvmlite_the_warning_names_the_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("llvmlite", "qrefit._kernels.cpu"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    with pytest.warns(UserWarning, match=r"qrefit\[cpu\]"):
        assert backends.launcher.__wrapped__("cpu", torch.bfloat16) is None
