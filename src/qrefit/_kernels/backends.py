"""Which kernels serve a device."""

import functools
import importlib
import warnings
from collections.abc import Sequence
from typing import Protocol

import torch

from qrefit._formats import Format
from qrefit._kernels.runs import NATIVE_DTYPES, Run
from qrefit._kernels.steps import Step

MODULES = {"cuda": "qrefit._kernels.gpu.launch", "cpu": "qrefit._kernels.cpu.launch"}


class Launch(Protocol):
    """Does `step` to every run. If a run's matrix `i` is not finite, lowers `fault` to the run's `tag + i`."""

    def __call__(
        self, step: Step, runs: Sequence[Run], device: torch.device, fault: torch.Tensor | None = None
    ) -> None: ...


def launcher_for(format: Format, device_type: str, dtype: torch.dtype) -> Launch | None:
    """As `launcher`, for a step that depends on the format."""
    if format.has_kernels:
        return launcher(device_type, dtype)
    _warn_of_definition(format.name)
    return None


@functools.cache
def _warn_of_definition(name: str) -> None:
    warnings.warn(f"qrefit has no kernels for {name}, so it quantizes in plain PyTorch, slowly.", stacklevel=3)


@functools.cache
def launcher(device_type: str, dtype: torch.dtype) -> Launch | None:
    """The compiled kernels for a device, or None, with one warning, if the definition has to serve."""
    if device_type == "meta" or not dtype.is_floating_point:
        return None
    if dtype not in NATIVE_DTYPES:
        reason = f"there are no kernels for {dtype}"
    elif device_type not in MODULES:
        reason = "there are no kernels for this device"
    else:
        try:
            return importlib.import_module(MODULES[device_type]).launch
        except Exception as error:  # A missing package, compiler or driver: each fails in a way of its own.
            reason = f"the kernels cannot be loaded ({error})"
            if getattr(error, "name", None) == "llvmlite":
                reason = "llvmlite is not installed (pip install 'qrefit[cpu]')"
    warnings.warn(
        f"qrefit quantizes on {device_type} in plain PyTorch, because {reason}. It gives the same bytes, slowly.",
        stacklevel=2,
    )
    return None
