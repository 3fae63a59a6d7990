"""The kernel for `Moves`. A program copies one tile of one row, in words of eight bytes."""

# Triton reads annotations as its own types, so tensors carry none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from qrefit._kernels.gpu.tiles import RECORD, find_record, pointer
from qrefit._kernels.jobs import Repeat

WORDS, WARPS = 4096, 8
_PADDING = (0,) * (RECORD.value - 7)
_compiled: dict[torch.device, Any] = {}  # Triton takes longer to find a compiled kernel than to start it.


@triton.jit(do_not_specialize=["table", "moves"])
def _move(table: tl.int64, moves: tl.int32, WORDS: tl.constexpr):
    record = find_record(pointer(table, tl.int64, 8), moves)
    tile = tl.program_id(0) - tl.load(record).to(tl.int32)
    across = tl.load(record + 1).to(tl.int32)
    row, first = (tile // across).to(tl.int64), (tile % across).to(tl.int64) * WORDS
    source = pointer(tl.load(record + 2) + row * tl.load(record + 5), tl.int64, 8) + first
    target = pointer(tl.load(record + 3) + row * tl.load(record + 6), tl.int64, 8) + first
    word = tl.arange(0, WORDS)
    inside = word < tl.minimum(tl.load(record + 4) - first, WORDS).to(tl.int32)
    tl.store(target + word, tl.load(source + word, inside), inside)


def launch_moves(moves: Sequence[tuple[int, ...]], device: torch.device) -> Repeat:
    """Each is a source's address, a target's, and their `Rows`."""
    records: list[int] = []
    programs = 0
    for source, target, number, width, source_step, target_step in moves:
        across = -(-width // (8 * WORDS))
        records += (programs, across, source, target, width // 8, source_step, target_step, *_PADDING)
        programs += across * number
    table = torch.tensor(records, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    repeat = functools.partial(_start, table.to(device, non_blocking=True), len(moves), programs)
    repeat()
    return repeat


def _start(table: torch.Tensor, moves: int, programs: int) -> None:
    with torch.cuda.device_of(table):
        if kernel := _compiled.get(table.device):
            kernel[programs, 1, 1](table.data_ptr(), moves, WORDS)
        else:
            _compiled[table.device] = _move[(programs,)](table.data_ptr(), moves, WORDS, num_warps=WARPS)
