"""Lets `verify` see what a cold load determines and no sync writes: frozen weights, tables, biases left at zero."""

import weakref
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
import xxhash
from torch import nn

from qrefit._receiver.census import Path, address, bits, dotted, has_bytes

_ROW_BYTES = 8 << 10


def _fingerprint(tensor: torch.Tensor) -> int:
    """Sums by rows and by columns, taken where the tensor lies, so that few of its bytes travel to the host."""
    raw = bits(tensor).contiguous().flatten().view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    end = len(raw) - len(raw) % _ROW_BYTES
    words = raw[:end].view(torch.int64).view(-1, _ROW_BYTES // 8)
    summary = torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), raw[end:]])
    return xxhash.xxh3_64_intdigest(summary.cpu().numpy().tobytes())


@dataclass(frozen=True, slots=True)
class _Record:
    fingerprint: int
    shape: torch.Size
    # What the engine may replace is then its own: a table by a longer one, or a draft's embedding by the model's.
    replaceable: weakref.ref[torch.Tensor] | None


class Unwritten:
    """Fingerprints of parameters and tables, taken right after the cold load, when it is not yet known which are."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._records: dict[Path, _Record] = {}
        self.record(modules)

    def record(self, names: Collection[str], *, replaceable: bool = False) -> None:
        for path, tensor in self._held():
            if path[0] not in names:
                continue
            if isinstance(tensor, nn.Parameter):
                same: weakref.ref[torch.Tensor] | None = weakref.ref(tensor) if replaceable else None
                self._records[path] = _Record(_fingerprint(tensor.data), tensor.shape, same)
            elif bool(bits(tensor).any()):  # A buffer of zeros is a kernel's state, and no table.
                self._records[path] = _Record(_fingerprint(tensor), tensor.shape, weakref.ref(tensor))

    def _held(self) -> Iterator[tuple[Path, torch.Tensor]]:
        """Each object once: all layers share one rotary table."""
        seen = set()
        for name, module in self._modules.items():
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and has_bytes(tensor) and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield (name, key), tensor

    def differences(self, written: Collection[int]) -> list[str]:
        """Those that have changed since. `written` are the addresses of the storages that a sync writes."""
        differing = []
        for path, tensor in self._held():
            record = self._records.get(path)
            if record is None or address(tensor) in written or record.shape != tensor.shape:
                continue
            is_replaced = record.replaceable is not None and record.replaceable() is not tensor
            if not is_replaced and _fingerprint(tensor.data) != record.fingerprint:
                differing.append(dotted(path))
        return differing
