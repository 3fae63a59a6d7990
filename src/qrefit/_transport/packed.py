"""A delta in fields of fixed width, which a GPU packs and unpacks at once. It is a little larger than `delta`'s.

Positions are in Elias-Fano code: their low bits as they are, and the rest in unary. A step is its place in a table of
the most common ones, or else follows whole.
"""

import itertools
import json
from typing import Any

import torch
import xxhash
from torch.nn.functional import pad

from qrefit._errors import SyncError
from qrefit._kernels.changes import Changes
from qrefit._kernels.compare import digest
from qrefit._transport.wire import Message

MAX_CHANGES = 1 << 24  # Either side needs about 40 bytes of the device's memory for each, for a moment.
_STEP_BITS = range(1, 7)
_HEADER = "count", "low", "table", "rare"


def _shifts(bits: int, device: torch.device) -> torch.Tensor:
    return torch.arange(0, 8 * bits, bits, device=device)


def _pack(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Eight values of `bits` bits each go into that many bytes, the first one lowest."""
    if bits == 8:
        return values
    words = (pad(values, (0, -len(values) % 8)).view(-1, 8) << _shifts(bits, values.device)).sum(1, keepdim=True)
    return words.view(torch.uint8)[:, :bits].flatten()


def _unpack(data: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    if bits == 8:
        return data
    words = pad(data.view(-1, bits), (0, 8 - bits)).view(torch.int64)
    return (words >> _shifts(bits, data.device)).to(torch.uint8).flatten()[:count] & (2**bits - 1)


def _fields(count: int, low: int, size: int, step_bits: int) -> list[tuple[int, int]]:
    """The bits and the number of each field's values: the unary code, the steps' places, and the low bits by bytes."""
    return [(1, count + (size >> low)), (step_bits, count), *((min(low - at, 8), count) for at in range(0, low, 8))]


def _checksum(header: list[Any], data: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([*header, digest(data)]).encode())


def encode(changes: Changes, size: int) -> tuple[Message, torch.Tensor]:
    """A header and the bytes, for one or more changes to a stretch of `size` bytes."""
    (positions, steps), count = changes, len(changes.steps)
    low = min(range(31), key=lambda bits: count * bits + (size >> bits))
    numbers = steps.int()
    frequency = torch.bincount(numbers, minlength=256).tolist()
    common = sorted(range(256), key=frequency.__getitem__, reverse=True)
    covered = [0, *itertools.accumulate(frequency[step] for step in common)]
    step_bits = min(_STEP_BITS, key=lambda bits: count * bits - 8 * covered[2**bits - 1])
    table = common[: 2**step_bits - 1]
    place_of = dict(zip(table, itertools.count()))
    places = steps.new_tensor([place_of.get(step, len(table)) for step in range(256)])[numbers]
    fields = _fields(count, low, size, step_bits)
    unary = steps.new_zeros(fields[0][1])
    unary.index_fill_(0, (positions >> low) + torch.arange(count, device=steps.device), 1)
    low_bits = (positions & (2**low - 1)).view(torch.uint8).view(-1, 4).unbind(1)
    packed = [_pack(values, bits) for values, (bits, _) in zip((unary, places, *low_bits), fields, strict=False)]
    packed.append(steps[places == len(table)])
    data = torch.cat([*packed, steps.new_zeros(-sum(map(len, packed)) % 4)])
    values = [count, low, table, len(packed[-1])]
    return dict(zip(_HEADER, values, strict=True), checksum=_checksum(values, data)), data


def _read(header: Any, size: int) -> list[Any]:
    values = [header.get(key) for key in _HEADER] if isinstance(header, dict) else []
    match values:
        case [int(count), int(low), list(table), int(rare)] if (
            0 <= rare <= count <= min(size, MAX_CHANGES)
            and count
            and 0 <= low < 31
            and size >> low <= 4 * count
            and len(table) in (2**bits - 1 for bits in _STEP_BITS)
            and all(isinstance(step, int) and 0 <= step < 256 for step in table)
        ):
            return values
    raise SyncError("A delta is corrupt: its header is not valid.")


def decode(header: Any, data: torch.Tensor, size: int, device: torch.device) -> Changes:
    """The changes to a stretch of `size` bytes, on `device`. Raises unless all of the delta is sound."""
    count, low, table, rare = values = _read(header, size)
    fields = _fields(count, low, size, len(table).bit_length())
    lengths = [*(number if bits == 8 else -(-number // 8) * bits for bits, number in fields), rare]
    if len(data) != sum(lengths) + -sum(lengths) % 4:
        raise SyncError("A delta is corrupt or cut short: its sizes do not add up.")
    data = data.to(device, copy=True)
    if _checksum(values, data) != header.get("checksum"):
        raise SyncError("A delta is corrupt: its checksum is wrong.")
    *packed, rare_steps = data[: sum(lengths)].split(lengths)
    unary, places, *low_bits = (_unpack(each, *field) for each, field in zip(packed, fields, strict=True))
    ones, is_rare = unary.nonzero()[:, 0], places == len(table)
    if len(ones) != count:
        raise SyncError("A delta is corrupt: its positions do not add up.")
    positions = (ones - torch.arange(count, device=device)) << low
    for number, byte in enumerate(low_bits):
        positions.add_(byte, alpha=256**number)
    if not (is_rare.sum() == rare) & (positions[-1] < size) & (positions[1:] > positions[:-1]).all():
        raise SyncError("A delta is corrupt: its positions do not rise within the image, or its steps do not add up.")
    return Changes(positions.int(), data.new_tensor([*table, 0])[places.int()].masked_scatter_(is_rare, rare_steps))
