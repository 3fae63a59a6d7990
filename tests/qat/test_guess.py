"""The one-pass NVFP4 kernels give the definition's values, whatever the guess."""

import math
import os
import subprocess
import sys

import pytest
import torch

from qrefit._formats import FORMATS

pytest.importorskip("triton")


def check(device, source, rows):
    from qrefit._qat import guess

    stack = torch.randn(6, rows, 272, generator=torch.Generator().manual_seed(0)).to(source)
    stack[4] = 0
    amax = stack.bfloat16().abs().amax((1, 2)).float()
    guessed = amax * torch.tensor([1, 1.01, 0, math.nan, 1, 1e-3])
    rounded, measured = guess.round_from_guess(stack.to(device), guessed.to(device), torch.bfloat16)
    assert torch.equal(measured.cpu(), amax)
    assert torch.equal(rounded.cpu(), FORMATS["nvfp4"].quantize(stack.bfloat16(), "amax").dequantize(torch.bfloat16))


def check_training(device):
    """A weight that remembers its last global scales against one that has none."""
    from qrefit._qat.rounding import round_stack

    stack = torch.randn(3, 16, 64, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    _, last = round_stack(stack, "nvfp4", None, torch.bfloat16)
    stack.data[1] *= 1.3
    found, expected = (round_stack(stack, "nvfp4", amax, torch.bfloat16) for amax in (last, None))
    assert all(map(torch.equal, found, expected))
    found[0].backward(expected[0].detach())
    assert torch.equal(stack.grad, expected[0].float())


@pytest.mark.gpu
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32])
def test_on_a_gpu(source):
    check("cuda", source, 1100)
    check_training("cuda")


def test_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-W", "ignore", __file__], env=environment, check=True, timeout=300)


if __name__ == "__main__":
    from qrefit._qat import guess, rounding

    guess.LANES = 2
    rounding._has_triton = lambda *_: True
    check_training("cpu")
    for dtype in (torch.bfloat16, torch.float32):
        check("cpu", dtype, 40)
