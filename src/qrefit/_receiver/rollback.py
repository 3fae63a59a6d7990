"""Keeps the previous contents of live storage for the length of an attempt."""

from collections.abc import Mapping

import torch

from qrefit._manifest.entry import aligned
from qrefit._receiver.site import Notices


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=source.is_cuda and target.is_cuda)


class Rollback:
    """The copy of live storage that an attempt can return to.

    On the device a layer is saved just before it is written. On the host all are saved before the pause.
    """

    def __init__(self, device: torch.device, notices: Notices) -> None:
        self._device, self._notices = device, notices
        self._host = torch.empty(0, dtype=torch.uint8, device="cpu")  # Pinning is slow, so this is reused.
        self._live: Mapping[str, list[torch.Tensor]] = {}
        self._copies: dict[str, list[torch.Tensor]] = {}
        self._saved: set[str] = set()
        self.place: str | None = None

    def open(self, live: Mapping[str, list[torch.Tensor]], place: str) -> None:
        """`place` is `gpu`, `host` or `auto`."""
        self.close()
        # What the rebuild itself needs on the device.
        headroom = 4 * max((sum(map(len, storages)) for storages in live.values()), default=0) + (1 << 30)
        sizes = [aligned(len(storage)) for storages in live.values() for storage in storages]
        arena = self._allocate(sum(sizes), place, headroom)
        slots = iter(arena.split(sizes))
        self._live = live
        self._copies = {name: [next(slots)[: len(storage)] for storage in storages] for name, storages in live.items()}
        self.place = "gpu" if arena.is_cuda else "host"
        if arena.device != self._device:
            for name in live:
                self.save(name)

    def _allocate(self, size: int, place: str, headroom: int) -> torch.Tensor:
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
        if self.place and name not in self._saved:
            _copy(self._copies[name], self._live[name])
            self._saved.add(name)

    def restore(self, written: list[str]) -> None:
        # Backwards, so that a storage which two layers share ends as it was before the first.
        for name in reversed(written):
            _copy(self._live[name], self._copies[name])

    def close(self) -> None:
        self._live, self._copies, self._saved, self.place = {}, {}, set(), None
