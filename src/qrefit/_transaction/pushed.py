"""A rank's part for a trainer of the first release, which pushes whole tensors and whose deltas are of one image."""

import torch

from qrefit._errors import SyncError
from qrefit._kernels.compare import digest
from qrefit._manifest import Manifest
from qrefit._plan.boxes import Parcel, lay_out
from qrefit._plan.rounds import whole_layout
from qrefit._receiver.image import HeldParcel
from qrefit._transport import delta
from qrefit._transport.buffers import NamedBuffer, Opened
from qrefit._transport.hosts import host_id
from qrefit._transport.wire import Message


class HostImage:
    """The whole image. The first rank of each host owns it and writes it. The host's other ranks open it."""

    def __init__(self, manifest: Manifest, device: torch.device) -> None:
        self._entries, self._device = manifest.entries, device
        self._runs, self.nbytes = lay_out(manifest.entries, whole_layout(manifest.own))
        self._memory: NamedBuffer | Opened | None = None
        self._owns = False
        self._parcel: HeldParcel | None = None

    @property
    def _held(self) -> HeldParcel:
        if self._parcel is None:
            raise SyncError("This rank holds no image.")
        return self._parcel

    def own(self, *, on_gpu: bool, alone: bool) -> Message:
        """Makes the host's image. Returns what its other ranks need to `share` it."""
        offer = None
        if alone:
            pin = self._device.type == "cuda" and not on_gpu
            device = self._device if on_gpu else "cpu"
            storage = torch.empty(self.nbytes, dtype=torch.uint8, device=device, pin_memory=pin)
        else:
            self._memory = NamedBuffer("cuda" if on_gpu else "shm", self.nbytes, self._device)
            storage, offer = self._memory.tensor, self._memory.offer()
        self._owns, self._parcel = True, HeldParcel(self._entries, self._runs, storage)
        return {"host": host_id(), "offer": offer}

    def share(self, offers: Message) -> None:
        if not self._owns:
            self._memory = Opened(offers[host_id()], self._device)
            self._parcel = HeldParcel(self._entries, self._runs, self._memory.tensors[0])

    def parcels(self) -> list[Parcel]:
        return [Parcel(self._runs, self._held.bytes)]

    def changed(self) -> set[str]:
        return self._held.changed

    def open(self, keep: bool) -> None:
        if isinstance(self._memory, NamedBuffer):
            self._memory.withdraw()
        if self._parcel is not None:
            self._parcel.open(keep=keep)

    def write(self, start: int, size: int, data: torch.Tensor, *, is_delta: bool) -> None:
        if self._owns and is_delta:
            self._held.apply(start, delta.decode(data.cpu().numpy().data, size))
        elif self._owns:
            self._held.write(start, data)

    def digest(self) -> str | None:
        return digest(self._held.bytes) if self._owns else None

    def undo(self) -> bool:
        return not self._owns or self._held.undo()

    def close(self) -> None:
        memory, self._memory, self._parcel = self._memory, None, None
        if memory is not None:
            memory.close()
