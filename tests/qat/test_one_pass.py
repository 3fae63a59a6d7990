"""The one-pass NVFP4 kernels give the definition's values, whatever the guess."""

import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from qrefit import _kernels
from qrefit._formats.nvfp4 import NVFP4
from qrefit._qat import rounding
from qrefit._qat.scales import Site
from tests.kernels.inputs import assert_same_bits

pytest.importorskip("triton")


def check_stacks(device, source, rows):
    from qrefit._qat import one_pass

    stack = torch.randn(7, rows, 272, generator=torch.Generator().manual_seed(0)).to(source)
    stack[4] = 0
    stack[6, -1, -1] = math.inf
    amax = stack.bfloat16().abs().amax((1, 2)).float()
    guessed = amax.nan_to_num(posinf=4) * torch.tensor([1, 1.01, 0, math.nan, 1, 1e-3, 1])
    rounded, measured = one_pass.round_from_guess(stack.to(device), guessed.to(device), torch.bfloat16)
    assert torch.equal(measured.cpu(), amax)
    assert_same_bits(rounded[:6], NVFP4.quantize(stack[:6].bfloat16(), "amax").dequantize(torch.bfloat16))
    assert rounded[6].isnan().all()


def check_training(device, shape):
    """A weight that remembers its last global scales against one that has none."""
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    guess = rounding.Guess()
    rounding.round_lone_weight(weight, "nvfp4", guess, torch.bfloat16)
    weight.data[1] *= 3
    expected = rounding.round_lone_weight(weight, "nvfp4", rounding.Guess(), torch.bfloat16).detach()
    with mock.patch.object(_kernels, "matrix_amax", side_effect=AssertionError("a pass of its own")):
        found = rounding.round_lone_weight(weight, "nvfp4", guess, torch.bfloat16)
    assert torch.equal(found, expected)
    found.backward(expected)
    assert torch.equal(weight.grad, expected.float())


def check_inputs(device, dtype):
    """With this scale, some blocks saturate and some have a subnormal scale."""
    x = torch.randn(3, 37, 48, generator=torch.Generator().manual_seed(0)) * torch.logspace(-5, 2, 37)[:, None]
    x, site = x.to(dtype), Site(["input"], exponent=-6)
    with mock.patch.object(_kernels, "measure", side_effect=AssertionError("a pass of its own")):
        for each in (x, x[:, :5].contiguous()):
            found = rounding.round_input(each.to(device), "nvfp4", "amax", site)
            assert_same_bits(found, NVFP4.fake_quantize_input(each, 2.0**-6))
    assert site.peaks() == [x.abs().max().item()]


def check_all(device, rows):
    for shape in ((3, 16, 64), (16, 64)):
        check_training(device, shape)
    for dtype in (torch.bfloat16, torch.float32):
        check_stacks(device, dtype, rows)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        check_inputs(device, dtype)


@pytest.mark.gpu
def test_on_a_gpu():
    check_all("cuda", 1100)


def test_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-W", "ignore", __file__], env=environment, check=True, timeout=300)


if __name__ == "__main__":
    from qrefit._qat import one_pass

    one_pass.LANES = 2
    rounding._one_pass = lambda *_: one_pass
    check_all("cpu", 40)
