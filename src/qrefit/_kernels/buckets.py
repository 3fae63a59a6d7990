"""Operations on all the jobs of a bucket at once."""

from collections.abc import Sequence

import torch

from qrefit._formats import Format
from qrefit._kernels import backends, plain
from qrefit._kernels.jobs import Job
from qrefit._kernels.runs import job_runs
from qrefit._kernels.steps import Step, weight_step
from qrefit._storage import values_of


def _readable(jobs: Sequence[Job]) -> list[Job]:
    """Lists of tensors are long, and have passed `all_ordinary` already."""
    return [
        job._replace(sources=values_of(job.sources, "A tensor")) if isinstance(job.sources, torch.Tensor) else job
        for job in jobs
    ]


def measure(jobs: Sequence[Job], dtype: torch.dtype, amax: torch.Tensor) -> None:
    """Raise contiguous float32 `amax[job.slot + i]` to the largest magnitude in the job's matrix `i`."""
    jobs = _readable(jobs)
    if launch := backends.launcher(amax.device.type, dtype):
        launch(Step("measure", dtype), job_runs(jobs, dtype, None, amax), amax.device)
    else:
        plain.measure(jobs, dtype, amax)


def quantize_into(
    out: torch.Tensor,
    jobs: Sequence[Job],
    format: Format,
    rule: str,
    dtype: torch.dtype,
    fault: torch.Tensor,
    amax: torch.Tensor | None = None,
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
    if launch := backends.launcher_for(format, out.device.type, dtype):
        launch(weight_step("quantize", dtype, format.name, rule), job_runs(jobs, dtype, out, amax), out.device, fault)
    else:
        plain.quantize_into(out, jobs, format, rule, dtype, fault, amax)


def copy_into(out: torch.Tensor, jobs: Sequence[Job], dtype: torch.dtype, fault: torch.Tensor) -> None:
    """Cast unquantized tensors into `out`, and look for NaN and infinity on the way.

    A job's `sources` is a sequence of contiguous tensors, or one tensor whose first dimension counts them.
    """
    jobs = _readable(jobs)
    if launch := backends.launcher(out.device.type, dtype):
        launch(Step("copy", dtype), job_runs(jobs, dtype, out, None), out.device, fault)
    else:
        plain.copy_into(out, jobs, dtype, fault)
