"""How close the quantization kernels come to the speed of a plain copy."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from qrefit._formats import FORMATS, Format, families
from qrefit._kernels import Job, new_fault_flag, quantize_into


@dataclass(frozen=True)
class Workload:
    """Separately allocated BF16 matrices of one shape."""

    count: int
    rows: int
    cols: int

    def __str__(self) -> str:
        return f"{self.count} x [{self.rows}, {self.cols}]"

    @property
    def input_bytes(self) -> int:
        return self.count * self.rows * self.cols * 2

    def part_bytes(self, format: Format) -> list[int]:
        """The sizes of all the data, all the scales and all the global scales."""
        data, scale = format.data_shape(self.rows, self.cols), format.scale_shape(self.rows, self.cols)
        sizes = (data[0] * data[1], scale[0] * scale[1] * format.scale_dtype.itemsize, 4 * format.has_global)
        return [self.count * size for size in sizes]

    def traffic(self, format: Format) -> int:
        """Input plus output. A global scale takes a pass of its own, so there the input counts twice."""
        return self.input_bytes * (1 + format.has_global) + sum(self.part_bytes(format))

    def matrices(self, device: torch.device) -> list[torch.Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        blanks = (torch.empty(self.rows, self.cols, dtype=torch.bfloat16, device=device) for _ in range(self.count))
        return [blank.normal_(0, 0.02, generator=generator) for blank in blanks]


GPU_WORKLOADS = (Workload(1, 32768, 8192), Workload(768, 512, 2048))
CPU_WORKLOADS = (Workload(1, 8192, 8192), Workload(64, 512, 2048))


@dataclass(frozen=True)
class KernelResult:
    """One format on one workload. Bandwidths are in bytes a second, read plus written."""

    workload: Workload
    format: str
    seconds: float  # For each call of several in a row, as in a sync, where the host prepares one while another runs.
    alone_seconds: float  # For a single call, from an idle device to an idle device.
    bandwidth: float
    copy_bandwidth: float

    @property
    def share_of_copy(self) -> float:
        return self.bandwidth / self.copy_bandwidth


def seconds_per_call(call: Callable[[], object], device: torch.device, calls: int, rounds: int = 7) -> float:
    """The median over `rounds` of the wall-clock time of `calls` calls in a row, after one call to warm up."""

    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    call()
    times = []
    for _ in range(rounds):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def calls_in_a_row(device: torch.device) -> int:
    return 20 if device.type == "cuda" else 1


def copy_bandwidth(size: int, device: torch.device) -> float:
    """Bytes read plus bytes written a second, by one copy of `size` bytes."""
    source = torch.ones(size // 2, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)
    return 2 * size / seconds_per_call(lambda: target.copy_(source), device, calls_in_a_row(device))


def bucket_call(workload: Workload, matrices: list[torch.Tensor], format: Format) -> Callable[[], None]:
    """All that a sender does for one bucket of these matrices: tables, launches, and the search for NaN."""
    device = matrices[0].device
    data, scale, global_scale = (-(-size // 256) * 256 for size in workload.part_bytes(format))
    out, fault = torch.empty(data + scale + global_scale, dtype=torch.uint8, device=device), new_fault_flag(device)
    jobs = [Job(matrices if workload.count > 1 else matrices[0][None], 0, data, data + scale)]
    return lambda: quantize_into(out, jobs, format, format.rules[0], torch.bfloat16, fault)


def measure_kernels(
    device: torch.device, workloads: Iterable[Workload] | None = None, formats: Iterable[str] = tuple(families())
) -> Iterator[KernelResult]:
    """Time each format on each workload, beside a copy of as many bytes."""
    names = list(formats)
    for workload in workloads or (GPU_WORKLOADS if device.type == "cuda" else CPU_WORKLOADS):
        copy, matrices = copy_bandwidth(workload.input_bytes, device), workload.matrices(device)
        for name in names:
            call = bucket_call(workload, matrices, FORMATS[name])
            seconds, alone = (seconds_per_call(call, device, calls) for calls in (calls_in_a_row(device), 1))
            yield KernelResult(workload, name, seconds, alone, workload.traffic(FORMATS[name]) / seconds, copy)
