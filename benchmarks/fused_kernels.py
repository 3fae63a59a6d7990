"""On a GPU: the kernels that QAT and the embedded engine use, and a bucket shaped as a sync's are.

python benchmarks/fused_kernels.py
"""

import time
from collections.abc import Callable
from functools import partial

import torch

from qrefit import _kernels
from qrefit._bench.kernels import GPU_WORKLOADS, Workload, bucket_call, copy_bandwidth, seconds_per_call
from qrefit._formats import FORMATS, Format

DEVICE = torch.device("cuda")


def host_microseconds(call: Callable[[], object]) -> float:
    """The least time that the host spends in a call, which does not wait for the device."""
    times = []
    for _ in range(20):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * min(times)


def single_tensors() -> None:
    (weight,) = GPU_WORKLOADS[0].matrices(DEVICE)
    copy, scale = copy_bandwidth(weight.nbytes, DEVICE), torch.tensor(0.01, device=DEVICE)
    print(f"{GPU_WORKLOADS[0]}: share of copy bandwidth, and the host's microseconds for a call.\n")
    print("| Format | Fake-quantize a weight | A transposed weight | Activations | Dequantize |\n" + "|---" * 5 + "|")
    for name, format in FORMATS.items():
        rule, passes = format.rules[0], 2 + format.has_global
        quantized = _kernels.quantize(weight, format, rule)
        packed = quantized.data.nbytes + quantized.scale.nbytes
        calls = [
            (partial(_kernels.fake_quantize, weight, format, rule), passes * weight.nbytes),
            (partial(_kernels.fake_quantize, weight.T, format, rule), passes * weight.nbytes),
            (partial(_kernels.fake_quantize_input, weight, format, scale), 2 * weight.nbytes),
            (partial(_kernels.dequantize, quantized, weight.dtype), packed + weight.nbytes),
        ]
        cells = [
            f"{traffic / seconds_per_call(call, DEVICE, 20) / copy:.0%}, {host_microseconds(call):.0f}"
            for call, traffic in calls
        ]
        print(f"| {name} |", " | ".join(cells), "|")


def many_jobs(runs: list[tuple[Workload, list[torch.Tensor]]], format: Format) -> Callable[[], None]:
    jobs, end = [], 0
    for workload, matrices in runs:
        offsets = []
        for size in workload.part_bytes(format):
            offsets.append(end)
            end += -(-size // 256) * 256
        jobs.append(_kernels.Job(matrices, *offsets))
    out, fault = torch.empty(end, dtype=torch.uint8, device=DEVICE), _kernels.new_fault_flag(DEVICE)
    return partial(_kernels.quantize_into, out, jobs, format, format.rules[0], torch.bfloat16, fault)


def buckets() -> None:
    attention = [Workload(1, 4096, 2048), Workload(1, 512, 2048), Workload(1, 512, 2048), Workload(1, 2048, 4096)]
    experts = [Workload(128, 768, 2048), Workload(128, 768, 2048), Workload(128, 2048, 768)]
    runs = [(workload, workload.matrices(DEVICE)) for workload in (attention + experts) * 8]
    small, copy = GPU_WORKLOADS[1], copy_bandwidth(2**30, DEVICE)
    matrices = small.matrices(DEVICE)
    print(f"\nEight layers of Qwen3-30B-A3B, {sum(workload.count for workload, _ in runs)} separate matrices.\n")
    print(f"| Format | ms | Share of copy | Host, microseconds | Host, for {small} |\n" + "|---" * 5 + "|")
    for name, format in FORMATS.items():
        call = many_jobs(runs, format)
        seconds = seconds_per_call(call, DEVICE, 5)
        share = sum(workload.traffic(format) for workload, _ in runs) / seconds / copy
        hosts = host_microseconds(call), host_microseconds(bucket_call(small, matrices, format))
        print(f"| {name} | {1e3 * seconds:.2f} | {share:.0%} | {hosts[0]:.0f} | {hosts[1]:.0f} |")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    single_tensors()
    buckets()
