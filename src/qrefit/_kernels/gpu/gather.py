"""The kernel for `Gather`. A program reads its part of the table once, and uses it for several blocks."""

from typing import Any

import torch
import triton
import triton.language as tl

from qrefit._kernels.gather_table import IN_ORDER, Gather

WORDS, BLOCKS, WARPS = 256, 8, 8
_compiled: dict[tuple[object, ...], Any] = {}  # Triton takes longer to find a compiled kernel than to start it.


@triton.jit
def _byte(source, index, values, MAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    byte = tl.load(source + index, index >= 0, other=0).to(tl.uint32)
    if MAPPED:
        byte = tl.load(values + byte).to(tl.uint32)
    return tl.where(index >= 0, byte, (~index).to(tl.uint32))


@triton.jit
def _gather(  # type: ignore[no-untyped-def]
    out, source, table, values, words, source_bytes, blocks,
    MAPPED: tl.constexpr, NIBBLES: tl.constexpr, WORDS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    word = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    inside = word < words
    first = tl.load(table + word, inside, other=-1)
    second = tl.load(table + words + word, inside, other=-1)
    third = tl.load(table + 2 * words + word, inside, other=-1)
    fourth = tl.load(table + 3 * words + word, inside, other=-1)
    for step in tl.static_range(BLOCKS):
        # A last group that is not full does its last block again, which spares every load a mask.
        block = tl.minimum(tl.program_id(1) * BLOCKS + step, blocks - 1).to(tl.int64)
        base = source + block * source_bytes
        packed = _byte(base, first, values, MAPPED) | (_byte(base, second, values, MAPPED) << 8)
        packed |= (_byte(base, third, values, MAPPED) << 16) | (_byte(base, fourth, values, MAPPED) << 24)
        if NIBBLES >= 0:
            ordered = tl.zeros_like(packed)
            for place in tl.static_range(8):
                ordered |= ((packed >> (4 * ((NIBBLES >> (3 * place)) & 7))) & 15) << (4 * place)
            packed = ordered
        tl.store(out + block * words + word, packed.to(tl.int32, bitcast=True), inside)


def launch_gather(out: torch.Tensor, source: torch.Tensor, gather: Gather) -> None:
    blocks, index, values, nibbles = gather
    words = index.shape[1]
    order = -1 if nibbles == IN_ORDER else sum(nibble << (3 * place) for place, nibble in enumerate(nibbles))
    tensors = out.view(torch.int32), source, index, source if values is None else values
    numbers = words, source.numel() // blocks, blocks, values is not None, order, WORDS, BLOCKS
    grid = -(-words // WORDS), -(-blocks // BLOCKS), 1
    variant = out.device, *numbers, *(tensor.data_ptr() % 16 for tensor in tensors)
    if kernel := _compiled.get(variant):
        kernel[grid](*tensors, *numbers)
    else:
        _compiled[variant] = _gather[grid](*tensors, *numbers, num_warps=WARPS)
