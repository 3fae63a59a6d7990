"""Chooses the kernels that serve a device, and launches them on all the jobs of a bucket at once."""

import functools
import importlib
import warnings
from collections.abc import Sequence
from typing import Protocol

import torch

from qrefit._formats import Format
from qrefit._kernels import plain
from qrefit._kernels.jobs import NATIVE_DTYPES, Job, Recording, Repeat, Run, Step, job_runs, weight_step
from qrefit._storage import values_of

MODULES = {"cuda": "qrefit._kernels.gpu.launch", "cpu": "qrefit._kernels.cpu.launch"}


class Launch(Protocol):
    """Does `step` to every run. If a run's matrix `i` is not finite, lowers `fault` to the run's `tag + i`.

    It returns what repeats the launch, if that can be done without the tensors.
    """

    def __call__(
        self, step: Step, runs: Sequence[Run], device: torch.device, fault: torch.Tensor | None = None
    ) -> Repeat | None: ...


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


def has_triton(device: torch.device) -> bool:
    """Whether the kernels that only move or compare bytes serve this device. They exist for GPUs alone."""
    return device.type == "cuda" and launcher("cuda", torch.bfloat16) is not None


def _readable(jobs: Sequence[Job]) -> list[Job]:
    """Lists of tensors are long, and have passed `all_ordinary` already."""
    return [
        job._replace(sources=values_of(job.sources, "A tensor")) if isinstance(job.sources, torch.Tensor) else job
        for job in jobs
    ]


def _note(recording: Recording | None, launch: Repeat | None, runs: Sequence[Run] = ()) -> None:
    if recording is not None:
        recording.add(launch, runs)


def measure(jobs: Sequence[Job], dtype: torch.dtype, amax: torch.Tensor, recording: Recording | None = None) -> None:
    """Raise contiguous float32 `amax[job.slot + i]` to the largest magnitude in the job's matrix `i`."""
    jobs = _readable(jobs)
    if launch := launcher(amax.device.type, dtype):
        runs = job_runs(jobs, dtype, None, amax)
        _note(recording, launch(Step("measure", dtype), runs, amax.device), runs)
    else:
        plain.measure(jobs, dtype, amax)
        _note(recording, None)


def quantize_into(
    out: torch.Tensor,
    jobs: Sequence[Job],
    format: Format,
    rule: str,
    dtype: torch.dtype,
    fault: torch.Tensor,
    amax: torch.Tensor | None = None,
    recording: Recording | None = None,
) -> None:
    """Quantize all jobs into `out`. Without `amax` from `measure`, each matrix gets a global scale of its own."""
    jobs = _readable(jobs)
    if not format.has_global:
        amax = None
    elif amax is None:
        slots, own = 0, []
        for job in jobs:
            own.append(job._replace(slot=slots))
            slots += len(job.sources)
        jobs, amax = own, torch.zeros(slots, dtype=torch.float32, device=out.device)
        measure(jobs, dtype, amax)
        _note(recording, None)
    if launch := launcher_for(format, out.device.type, dtype):
        runs = job_runs(jobs, dtype, out, amax)
        _note(recording, launch(weight_step("quantize", dtype, format.name, rule), runs, out.device, fault), runs)
    else:
        plain.quantize_into(out, jobs, format, rule, dtype, fault, amax)
        _note(recording, None)


def copy_into(
    out: torch.Tensor, jobs: Sequence[Job], dtype: torch.dtype, fault: torch.Tensor, recording: Recording | None = None
) -> None:
    """Cast unquantized tensors into `out`, and look for NaN and infinity on the way.

    A job's `sources` is a sequence of contiguous tensors, or one tensor whose first dimension counts them.
    """
    jobs = _readable(jobs)
    if launch := launcher(out.device.type, dtype):
        runs = job_runs(jobs, dtype, out, None)
        _note(recording, launch(Step("copy", dtype), runs, out.device, fault), runs)
    else:
        plain.copy_into(out, jobs, dtype, fault)
        _note(recording, None)
