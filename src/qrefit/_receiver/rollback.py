"""Keeps the previous contents of live storage for the length of an attempt."""

from collections.abc import Mapping

import torch

from qrefit._kernels.moves import Moves, Rows
from qrefit._manifest.entry import aligned
from qrefit._receiver.site import Notices


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    moves = Moves()
    for target, source in zip(targets, sources, strict=True):
        if not moves.add(target, source, Rows(1, source.numel())):
            target.copy_(source, non_blocking=source.is_cuda and target.is_cuda)
    moves.launch()


class Rollback:
    """The copy of live storage that an attempt can return to.

    It is made as the attempt opens. The engine is not paused yet, and the trainer is still checking its tensors.
    """

    def __init__(self, device: torch.device, notices: Notices) -> None:
        self._device, self._notices = device, notices
        self._host = torch.empty(0, dtype=torch.uint8, device="cpu")  # Pinning is slow, so this is reused.
        self._reserved: torch.Tensor | None = None
        self._live: Mapping[str, list[torch.Tensor]] = {}
        self._copies: dict[str, list[torch.Tensor]] = {}
        self.place: str | None = None

    def open(self, live: Mapping[str, list[torch.Tensor]], place: str) -> None:
        """`place` is `gpu`, `reserved`, `host` or `auto`."""
        self.close()
        sizes = {name: [storage.numel() for storage in storages] for name, storages in live.items()}
        # What the rebuild itself needs on the device.
        headroom = 4 * max(map(sum, sizes.values()), default=0) + (1 << 30)
        arena = self._allocate(sum(aligned(size) for each in sizes.values() for size in each), place, headroom)
        self._live, start = live, 0
        for name in live:
            self._copies[name] = []
            for size in sizes[name]:
                self._copies[name].append(arena[start : start + size])
                start += aligned(size)
            self.save(name)
        self.place = "gpu" if arena.is_cuda else "host"

    def _allocate(self, size: int, place: str, headroom: int) -> torch.Tensor:
        if place == "reserved":
            if self._reserved is None or len(self._reserved) != size:
                self.release()
                self._reserved = torch.empty(size, dtype=torch.uint8, device=self._device)
            return self._reserved
        self.release()
        if self._device.type != "cuda":
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        if place == "gpu" or (place == "auto" and torch.cuda.mem_get_info(self._device)[0] > size + headroom):
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        if place == "auto":
            self._notices.add(
                "The GPU has no room for a rollback copy of {:.1f} GB, so it goes to the host.", size / 1e9
            )
        if len(self._host) != size:
            self._host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return self._host

    def save(self, name: str) -> None:
        _copy(self._copies[name], self._live[name])

    def restore(self, written: list[str]) -> None:
        for name in written:
            _copy(self._live[name], self._copies[name])

    def close(self) -> None:
        self._live, self._copies, self.place = {}, {}, None

    def release(self) -> None:
        """Gives up the memory that was reserved. An open attempt keeps its copy."""
        self._reserved = None
