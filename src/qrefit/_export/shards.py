"""Writes safetensors shards one tensor at a time.

The safetensors library wants a whole file's tensors in memory at once. Here every name and size is known beforehand,
so the headers are written first and each tensor goes straight to its place, in any order.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from qrefit._errors import QrefitError
from qrefit._folders import INDEX
from qrefit._manifest.locate import SAFETENSORS_DTYPES

SHARD_BYTES = 4 << 30
_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


class Stored(NamedTuple):
    """A tensor in a file. `pieces` names the equal slices in which it arrives, if it does not arrive whole."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Sequence[str] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Slot(NamedTuple):
    file: str
    offset: int
    nbytes: int
    dtype: torch.dtype


class Shards:
    """The layout of a checkpoint's tensors in files."""

    def __init__(self, tensors: Iterable[Stored]) -> None:
        shards: list[list[Stored]] = [[]]
        size = self.nbytes = 0
        for tensor in tensors:
            if size and size + tensor.nbytes > SHARD_BYTES:
                shards.append([])
                size = 0
            shards[-1].append(tensor)
            size += tensor.nbytes
            self.nbytes += tensor.nbytes
        names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
        self._shards = dict(zip(names if shards[1:] else ["model.safetensors"], shards, strict=True))

    @property
    def files(self) -> list[str]:
        return [*self._shards, INDEX] if len(self._shards) > 1 else [*self._shards]

    def write(self, folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], metadata: Mapping[str, str]) -> None:
        """Fills the files from `tensors`, which must be exactly what was laid out."""
        slots: dict[str, _Slot] = {}
        for file in self._shards:
            slots |= self._write_header(folder / file, metadata)
        for name, tensor in tensors:
            slot = slots.pop(name, None)
            if slot is None or (slot.dtype, slot.nbytes) != (tensor.dtype, tensor.nbytes):
                raise QrefitError(f"{name} is not what the model had when saving began. Leave it alone until then.")
            with open(folder / slot.file, "r+b") as shard:
                shard.seek(slot.offset)
                shard.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        if slots:
            raise QrefitError(f"{next(iter(slots))} went missing while saving. Leave the model alone until then.")
        if INDEX in self.files:
            where = {tensor.name: file for file, shard in self._shards.items() for tensor in shard}
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": where}
            (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")

    def _write_header(self, path: Path, metadata: Mapping[str, str]) -> dict[str, _Slot]:
        # The format allows no gaps, so wide elements go first to keep every tensor aligned.
        tensors = sorted(self._shards[path.name], key=lambda tensor: -tensor.dtype.itemsize)
        header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
        end = 0
        for tensor in tensors:
            span = [end, end := end + tensor.nbytes]
            header[tensor.name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        offset = path.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, offset + end)
        slots = {}
        for tensor in tensors:
            names = tensor.pieces or [tensor.name]
            size = tensor.nbytes // len(names)
            for name in names:
                slots[name] = _Slot(path.name, offset, size, tensor.dtype)
                offset += size
        return slots
