"""qrefit's quantization kernels beside a copy, verl's FP8 kernel and torchao, in one run.

    pip install torchao && pip install --no-deps verl==0.9.1
    python benchmarks/quantize.py            # on the GPU, against compiled torchao and verl
    python benchmarks/quantize.py --cpu      # against eager torchao

Exits with 1 if a target is missed.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from qrefit._bench.kernels import (
    CPU_WORKLOADS,
    GPU_WORKLOADS,
    bucket_call,
    calls_in_a_row,
    measure_kernels,
    seconds_per_call,
)
from qrefit._formats import FORMATS, families

GPU_SHARE_OF_COPY = 0.85
CPU_TIMES_TORCHAO = 15

Peer = Callable[[torch.Tensor], object]


def torchao_quantizers(compiled: bool) -> dict[str, Peer]:
    """torchao's function for each format, under the same scale rule."""
    from torchao.prototype.mx_formats.config import ScaleCalculationMode as Mode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
    from torchao.quantization.quant_primitives import (
        MappingType,
        _choose_scale_float8,
        _quantize_affine_float8,
        choose_qparams_affine,
        quantize_affine,
    )

    def fp8(weight: torch.Tensor) -> object:
        scale = _choose_scale_float8(weight, [128, 128])
        return _quantize_affine_float8(weight, scale), scale

    def int4(weight: torch.Tensor, group: int) -> object:
        scale, zero = choose_qparams_affine(weight, MappingType.SYMMETRIC, (1, group), torch.int8, -8, 7)
        codes = quantize_affine(weight, (1, group), scale, zero, torch.int8, -8, 7).add(8).view(torch.uint8)
        return codes[:, ::2] | codes[:, 1::2] << 4, scale

    # Inductor in PyTorch 2.11 cannot compile EVEN. FLOOR is torchao's default, and does less work.
    mxfp4_mode = Mode.FLOOR if compiled else Mode.EVEN
    peers = {
        "fp8": fp8,
        "mxfp8": lambda weight: to_mx(weight, torch.float8_e4m3fn, 32, Mode.RCEIL),
        "mxfp4": lambda weight: to_mx(weight, torch.float4_e2m1fn_x2, 32, mxfp4_mode),
        "nvfp4": lambda weight: nvfp4_quantize(weight, 16, per_tensor_amax_to_scale(weight.abs().max())),
    }
    peers |= {name: partial(int4, group=each.block[1]) for name, each in FORMATS.items() if each.family == "int4"}
    return {name: torch.compile(peer, dynamic=False) if compiled else peer for name, peer in peers.items()}


def verl_quantizer() -> Peer:
    """Loaded from its file, because importing verl itself needs Ray and much else."""
    package = importlib.util.find_spec("verl")
    if package is None or package.origin is None:
        sys.exit("verl is not installed. Run: pip install --no-deps verl==0.9.1")
    spec = importlib.util.spec_from_file_location(
        "verl_fp8", Path(package.origin).parent / "utils/kernel/fp8_kernel.py"
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return lambda weight: module.scaled_fp8_blockwise(weight, [128, 128])


def over(peer: Peer, matrices: list[torch.Tensor]) -> Callable[[], None]:
    def call() -> None:
        for matrix in matrices:
            peer(matrix)

    return call


def on_gpu(formats: list[str]) -> bool:
    device = torch.device("cuda")
    compiled = torchao_quantizers(compiled=True)
    verl, met = verl_quantizer(), True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Milliseconds, and share of copy bandwidth.\n")
    print("| Input | Copy | Format | qrefit | qrefit, one call alone | compiled torchao | verl |\n" + "|---" * 7 + "|")
    for workload in GPU_WORKLOADS:
        matrices, calls = workload.matrices(device), calls_in_a_row(device) if workload.count == 1 else 1
        for result in list(measure_kernels(device, [workload], formats)):
            peers = [compiled[result.format]] + [verl] * (result.format == "fp8")
            times = [result.seconds, result.alone_seconds]
            times += [seconds_per_call(over(peer, matrices), device, calls) for peer in peers]
            cells = [f"{1e3 * t:.3f} ({result.share_of_copy * result.seconds / t:.0%})" for t in times] + [""]
            print(
                f"| {workload} | {result.copy_bandwidth / 1e12:.2f} TB/s | {result.format} |",
                " | ".join(cells[:4]),
                "|",
            )
            met &= result.share_of_copy >= GPU_SHARE_OF_COPY
    return met


def best_seconds(call: Callable[[], object], rounds: int) -> float:
    """The least time of several. With one thread that is CPU time, which other programs disturb less."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    times = []
    for _ in range(rounds):
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def on_cpu(formats: list[str]) -> bool:
    peers, met = torchao_quantizers(compiled=False), True
    print(f"{torch.get_num_threads()} thread(s), torch {torch.__version__}. GB of BF16 input a second.\n")
    print("| Input | Format | qrefit | eager torchao | Ratio |\n" + "|---" * 5 + "|")
    for workload in CPU_WORKLOADS:
        matrices = workload.matrices(torch.device("cpu"))
        for name in formats:
            ours = best_seconds(bucket_call(workload, matrices, FORMATS[name]), 7)
            theirs = best_seconds(over(peers[name], matrices), 2)
            size = workload.input_bytes / 1e9
            print(f"| {workload} | {name} | {size / ours:.1f} | {size / theirs:.2f} | {theirs / ours:.0f} |")
            met &= theirs / ours >= CPU_TIMES_TORCHAO
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="measure the CPU kernels")
    parser.add_argument("--format", action="append", choices=list(FORMATS), help="only this format; may be repeated")
    arguments = parser.parse_args()
    if not arguments.cpu and not torch.cuda.is_available():
        parser.error("there is no CUDA device. Use --cpu.")
    met = (on_cpu if arguments.cpu else on_gpu)(arguments.format or families())
    print("\nEvery target is met." if met else "\nA target is missed.")
    sys.exit(not met)
