"""The host's side of the Triton kernels: tables of addresses, and as few launches as the sources allow."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime import driver

from qrefit._kernels.gpu.kernels import process
from qrefit._kernels.gpu.tiles import RECORD
from qrefit._kernels.jobs import Repeat, Run, Step

TYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.uint8: tl.uint8,
    torch.int32: tl.int32,
}


class Tuning(NamedTuple):
    """How a kernel is launched."""

    size: int  # Elements in a tile.
    warps: int


class _Start(NamedTuple):
    """One kernel of a launch."""

    source: torch.dtype
    height: int
    programs: int
    scalars: tuple[Any, ...]
    table: torch.Tensor | None = None  # Kept alive, since the scalars have its address.


# Measured on an H100.
TUNINGS = {
    "measure": Tuning(16384, 8),
    "copy": Tuning(4096, 4),
    "quantize": Tuning(4096, 4),
    "quantize nvfp4": Tuning(2048, 1),
    "fake": Tuning(4096, 4),
    "input": Tuning(4096, 4),
    "dequantize": Tuning(4096, 4),
    "square": Tuning(128 * 128, 8),
    "strided": Tuning(4096, 8),
}
STRIDED_HEIGHT = 32

# Triton takes longer to find a compiled kernel from its arguments than a small kernel takes to run.
_compiled: dict[tuple[object, ...], tuple[Any, tuple[object, ...]]] = {}

if torch.cuda.is_initialized():
    driver.active.get_current_target()  # Fails here, where the definition can take over, if Triton has no C compiler.


@functools.cache
def has_native_instructions(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)


def launch(step: Step, runs: Sequence[Run], device: torch.device, fault: torch.Tensor | None = None) -> Repeat:
    """Queue `step` for all runs: one launch for each source dtype, and more only for strided or unaligned sources."""
    repeat = functools.partial(_start_all, step, device, _prepare(step, runs, device, fault))
    repeat()
    return repeat


def _start_all(step: Step, device: torch.device, starts: list[_Start]) -> None:
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _start_all(step, device, starts)
    for source, height, programs, scalars, _ in starts:
        _start(step, source, height, device, programs, *scalars)
    return None


def _prepare(step: Step, runs: Sequence[Run], device: torch.device, fault: torch.Tensor | None) -> list[_Start]:
    flag = 0 if fault is None else fault.data_ptr()
    if len(runs) == 1 and isinstance(stack := runs[0].sources, torch.Tensor):
        # No table, so nothing is uploaded and a CUDA graph can capture the launch.
        run = runs[0]
        count, address, stride = stack.shape[0], stack.data_ptr(), stack.stride(0) * run.dtype.itemsize
        height = _height(step, run, address | (stride if count > 1 else 0))
        tiles = _tiles(step, run, height)
        return [_Start(run.dtype, height, count * tiles, (0, 0, flag, address, stride, tiles, *run[2:]))]

    groups: dict[tuple[torch.dtype, int], list[tuple[Run, np.ndarray]]] = {}
    for run in runs:
        addresses = run.addresses()
        height = _height(step, run, int(np.bitwise_or.reduce(addresses)))
        groups.setdefault((run.dtype, height), []).append((run, addresses))
    starts = []
    for (source, height), members in groups.items():
        table, programs = _upload_table(step, members, height, device)
        scalars = table.data_ptr(), len(members), flag, *[0] * RECORD.value
        starts.append(_Start(source, height, programs, scalars, table))
    return starts


def _height(step: Step, run: Run, address_bits: int) -> int:
    """The rows that a tile spans, or 0 if the run can be read as flat, aligned memory."""
    if step.op == "dequantize" and step.width:
        return 0  # The caller has made it so.
    if step.op in ("measure", "copy"):
        whole = run.rows * run.cols % step.width == 0
    else:
        whole = run.cols % (step.width or 8) == 0
    if whole and run.contiguous and address_bits % (8 if step.op == "dequantize" else 16) == 0:
        return 0
    return STRIDED_HEIGHT if run.rows >= STRIDED_HEIGHT else 1


@functools.cache
def _tuning(step: Step, height: int) -> Tuning:
    if not step.width or height:
        return TUNINGS["strided" if step.width else "square"]
    return TUNINGS.get(f"{step.op} {step.format}") or TUNINGS[step.op]


def _tiles(step: Step, run: Run, height: int) -> int:
    """How many tiles each matrix has."""
    size = _tuning(step, height).size
    if not step.width:
        height = 128
    if height:
        return -(-run.rows // height) * -(-run.cols // (size // height))
    return -(-run.rows * run.cols // size)


def _upload_table(
    step: Step, members: list[tuple[Run, np.ndarray]], height: int, device: torch.device
) -> tuple[torch.Tensor, int]:
    records: list[int] = []
    programs, length = 0, len(members) * RECORD.value
    for run, addresses in members:
        tiles = _tiles(step, run, height)
        records += (programs, length, tiles, *run[2:])
        programs += tiles * len(addresses)
        length += len(addresses)
    # PyTorch's allocator does not hand out pinned memory again until the copies that read it have run.
    table = torch.empty(length, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    np.concatenate([np.array(records, np.int64), *(addresses for _, addresses in members)], out=table.numpy())
    return table.to(device, non_blocking=True), programs


def specialization(
    step: Step, source: torch.dtype, height: int, table: bool, native: bool
) -> tuple[tuple[object, ...], dict[str, object]]:
    """The kernel's compile-time arguments, and the compiler's options."""
    size, warps = _tuning(step, height)
    constants = (
        table, step.op, step.format, step.carry, step.at_zero, TYPES[source], TYPES[step.dtype],
        step.width, size, height, native,
    )  # fmt: skip
    return constants, {"num_warps": warps, "enable_fp_fusion": False}


def _start(step: Step, source: torch.dtype, height: int, device: torch.device, programs: int, *scalars: int) -> None:
    variant = (step, source, height, scalars[0] != 0, has_native_instructions(device))
    if known := _compiled.get((variant, device)):
        kernel, constants = known
        kernel[programs, 1, 1](*scalars, *constants)
        return
    constants, options = specialization(*variant)
    kernel = process[(programs,)](*scalars, *constants, **options)
    if kernel is not None:  # The interpreter compiles nothing.
        _compiled[variant, device] = (kernel, constants)
