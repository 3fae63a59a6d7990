"""The kernels for `compare`. One dense pass marks changed bytes, a bit each. A sparse one collects them."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from qrefit._kernels.changes import DIGEST_WORDS, Changes, Limit, digest_keys

MARKS = 256  # 32-bit words of marks in a tile.
DIGEST_BLOCKS = 4


@triton.jit
def _ones(word):  # type: ignore[no-untyped-def]
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _mark(new, old, marks, counts, words, MARKS: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = tl.program_id(0) * MARKS + tl.arange(0, MARKS), tl.arange(0, 8)[None, :]
    word = row[:, None] * 8 + column
    inside = word < words
    differs = (tl.load(new + word, inside, other=0) ^ tl.load(old + word, inside, other=0)).to(tl.uint32, bitcast=True)
    # The lowest bit of each byte that is not zero, and then those four bits side by side.
    flags = ((((differs & 0x7F7F7F7F) + 0x7F7F7F7F) | differs) >> 7) & 0x01010101
    marked = tl.sum(((flags * 0x10204080) >> 28) << (4 * column).to(tl.uint32), 1)
    tl.store(marks + row, marked.to(tl.int32, bitcast=True))
    tl.store(counts + tl.program_id(0), tl.sum(_ones(marked), 0))


@triton.jit
def _collect(new, old, marks, ends, positions, steps, MARKS: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0) * MARKS + tl.arange(0, MARKS)
    marked = tl.load(marks + row).to(tl.uint32, bitcast=True)
    count = _ones(marked)
    slot = tl.load(ends + tl.program_id(0)) - tl.sum(count, 0) + tl.cumsum(count, 0) - count
    rounds, done = tl.max(count, 0), 0
    while done < rounds:
        has = done < count
        rest = marked & (marked - 1)
        position = row * 32 + _ones((marked ^ rest) - 1)
        value = tl.load(new + position, has)
        tl.store(steps + slot + done, value - tl.load(old + position, has), has)
        tl.store(positions + slot + done, position, has)
        tl.store(old + position, value, has)
        marked = rest
        done += 1


def launch_changes(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], most: Limit) -> list[Changes | None]:
    """Waits for the device once, to learn how many changes there are."""
    marked = []
    with torch.cuda.device_of(pairs[0][0]):
        for new, old in pairs:
            tiles = triton.cdiv(len(new), 32 * MARKS)
            marks, counts = (new.new_empty(size, dtype=torch.int32) for size in (tiles * MARKS, tiles))
            _mark[(tiles,)](new.view(torch.int32), old.view(torch.int32), marks, counts, len(new) // 4, MARKS)
            marked.append((marks, counts.cumsum(0, dtype=torch.int32)))
        totals = torch.stack([ends[-1] for _, ends in marked]).tolist()
        taken: list[Changes | None] = []
        for (new, old), (marks, ends), total in zip(pairs, marked, totals, strict=True):
            if total > most(len(new)):
                old.copy_(new)
                taken.append(None)
                continue
            changes = Changes(new.new_empty(total, dtype=torch.int32), new.new_empty(total))
            if total:
                _collect[(len(ends),)](new, old, marks, ends, *changes, MARKS, num_warps=2)
            taken.append(changes)
    return taken


@triton.jit
def _sums(source, keys, sums, words, WORDS: tl.constexpr, BLOCKS: tl.constexpr):  # type: ignore[no-untyped-def]
    block, place = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS), tl.arange(0, WORDS)[None, :]
    word = block[:, None] * WORDS + place
    values = tl.load(source + word, word < words, other=0).to(tl.uint32, bitcast=True).to(tl.int64)
    low = tl.load(keys + place).to(tl.uint32, bitcast=True).to(tl.int64)
    key = low | (tl.load(keys + WORDS + place).to(tl.int64) << 32)
    tl.store(sums + block, tl.sum(values * key, 1), block * WORDS < words)


@functools.cache
def _key_halves(device: torch.device) -> torch.Tensor:
    """Halves are as wide as the words, so that both load in one layout and nothing passes through shared memory."""
    return digest_keys(device).view(torch.int32).view(-1, 2).T.contiguous()


def launch_block_sums(buffer: torch.Tensor) -> torch.Tensor:
    words = buffer.view(torch.int32)
    sums = buffer.new_empty(triton.cdiv(len(words), DIGEST_WORDS), dtype=torch.int64)
    with torch.cuda.device_of(buffer):
        _sums[(triton.cdiv(len(sums), DIGEST_BLOCKS),)](
            words, _key_halves(buffer.device), sums, len(words), DIGEST_WORDS, DIGEST_BLOCKS, num_warps=2
        )
    return sums.view(torch.uint8)
