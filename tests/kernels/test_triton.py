"""The Triton kernels without a GPU: run by Triton's interpreter, and compiled for real targets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qrefit._formats import FORMATS, families
from qrefit._kernels.jobs import weight_step

triton = pytest.importorskip("triton")

# The interpreter takes minutes for all the tests that it can run. These reach every operation and layout.
INTERPRETED = (
    "mixed_shapes or one_slot or (fault_flag and nan) or (copies and dtype0) or every_code or ragged "
    "or (every_bfloat16 and (fp8-amax or mxfp4-even)) or (activations and not round_up and not mxfp4) "
    "or (not_finite and nan) or master or test_compare"
)


def test_the_interpreter_gives_the_definitions_bytes():
    files = [str(Path(__file__).with_name(name)) for name in ("test_buckets.py", "test_tensors.py", "test_compare.py")]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-W", "ignore", "-k", INTERPRETED, *files],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]


@pytest.mark.parametrize(("name", "capability"), [*((name, 90) for name in families()), ("nvfp4", 80), ("mxfp8", 100)])
def test_compiled_kernels_load_wide_and_round_exactly(name, capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from qrefit._kernels.gpu.kernels import SCALARS, process
    from qrefit._kernels.gpu.launch import specialization

    step = weight_step("quantize", torch.bfloat16, name, FORMATS[name].rules[0])
    constants, options = specialization(step, torch.bfloat16, height=0, table=True, native=capability >= 90)
    signature = {parameter.name: parameter.annotation for parameter in process.params}
    source = ASTSource(process, signature, dict(zip(process.arg_names[len(SCALARS) :], constants, strict=True)))
    ptx = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options).asm["ptx"]
    assert "ld.global.v4" in ptx
    assert "ld.global.b16" not in ptx
    assert "div.full" not in ptx and "div.approx" not in ptx
    assert ".ftz" not in ptx.replace("rcp.approx.ftz", "")
