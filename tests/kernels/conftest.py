import os

import pytest
import torch

from qrefit._kernels import backends

# Triton reads this when it is imported, so test_interpreter.py runs these tests again in a process of their own.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-portable")]


@pytest.fixture(params=["interpreter"] if INTERPRETED else ["cpu", "plain", *GPU])
def device(request, monkeypatch):
    """A device, with one of the implementations put in charge of it."""
    if request.param == "plain":
        monkeypatch.setattr(backends, "launcher", lambda device_type, dtype: None)
    elif request.param == "interpreter":
        from qrefit._kernels.gpu.launch import launch

        monkeypatch.setattr(backends, "launcher", lambda device_type, dtype: launch)
    elif request.param == "cuda-portable":
        monkeypatch.setattr("qrefit._kernels.gpu.launch.has_native_instructions", lambda device: False)
    device = torch.device("cuda" if request.param.startswith("cuda") else "cpu")
    assert (backends.launcher(device.type, torch.bfloat16) is None) == (request.param == "plain")
    return device
