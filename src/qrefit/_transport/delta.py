"""A delta on the wire: the gaps between changed bytes and their steps, in four streams that Zstandard codes."""

import struct

import numpy as np
import torch
import xxhash

from qrefit._errors import SyncError
from qrefit._kernels.changes import Changes
from qrefit._transport.wire import Payload

_CHECKSUM = struct.Struct("<Q")
_HEADER = struct.Struct("<IIIIII")  # The numbers of changes and of long gaps, and each stream's coded size.
_LONG = 0xFFFF


def streams(changes: Changes) -> list[torch.Tensor]:
    """Low and high bytes of the gaps, the gaps that two bytes cannot hold, and the steps. On the changes' device."""
    positions = changes.positions
    gaps = torch.diff(positions, prepend=positions.new_full((1,), -1)).sub_(1)
    planes = gaps.clamp(max=_LONG).view(torch.uint8).view(-1, 4)
    return [planes[:, 0].contiguous(), planes[:, 1].contiguous(), gaps[gaps >= _LONG].view(torch.uint8), changes.steps]


def encode(changes: Changes) -> bytes:
    import zstandard

    plain = [stream.cpu().numpy() for stream in streams(changes)] if len(changes.steps) else [np.empty(0, np.uint8)] * 4
    # Matches hardly pay in such data. At its longest minimum match, Zstandard is mostly a fast Huffman coder.
    settings = zstandard.ZstdCompressionParameters.from_level(1, min_match=7)
    coded = [zstandard.ZstdCompressor(compression_params=settings).compress(stream.data) for stream in plain]
    body = b"".join([_HEADER.pack(len(changes.steps), len(plain[2]) // 4, *map(len, coded)), *coded])
    return _CHECKSUM.pack(xxhash.xxh3_64_intdigest(body)) + body


def _expand(coded: memoryview, size: int) -> np.ndarray:
    import zstandard

    try:
        # The frame's own claim is checked first, so that no more than `size` is ever allocated.
        if zstandard.frame_content_size(coded) == size:
            plain = zstandard.ZstdDecompressor().decompress(coded, allow_extra_data=False)
            if len(plain) == size:
                return np.frombuffer(plain, np.uint8)
    except zstandard.ZstdError:
        pass
    raise SyncError("A delta is corrupt: one of its streams cannot be decoded.")


def decode(payload: Payload, size: int) -> Changes:
    """The changes to a stretch of `size` bytes, on the host. Raises unless all of the payload is sound.

    Zstandard and NumPy let other threads run meanwhile.
    """
    body = memoryview(payload)[_CHECKSUM.size :]
    if len(body) < _HEADER.size or _CHECKSUM.unpack_from(payload)[0] != xxhash.xxh3_64_intdigest(body):
        raise SyncError("A delta is corrupt or cut short: its checksum is wrong.")
    count, long_count, *sizes = _HEADER.unpack_from(body)
    if not long_count <= count <= size or _HEADER.size + sum(sizes) != len(body):
        raise SyncError("A delta is corrupt: its sizes do not add up.")
    ends = np.cumsum([_HEADER.size, *sizes]).tolist()
    expected = zip(ends, ends[1:], (count, count, 4 * long_count, count), strict=False)
    low, high, long, steps = (_expand(body[start:stop], plain) for start, stop, plain in expected)
    gaps = np.left_shift(high, 8, dtype=np.uint32)
    gaps |= low
    long_places = np.flatnonzero(gaps == _LONG)
    if len(long_places) != long_count:
        raise SyncError("A delta is corrupt: its long gaps do not add up.")
    gaps[long_places] = long.view("<u4")
    if int(gaps.sum(dtype=np.uint64)) + count > size:
        raise SyncError("A delta is corrupt: it reaches past its part of the image.")
    gaps[1:] += 1
    positions = np.cumsum(gaps, dtype=np.uint32, out=gaps)
    return Changes(torch.from_numpy(positions.view(np.int32)), torch.from_numpy(steps.copy()))
