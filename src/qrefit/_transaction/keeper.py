"""One rank's steps on the checkpoint image."""

import torch

from qrefit._errors import SyncError
from qrefit._kernels.compare import digest
from qrefit._manifest.image import ImageLayout
from qrefit._plan.boxes import Parcel, Run, members_box
from qrefit._receiver import Receiver
from qrefit._receiver.image import HeldImage
from qrefit._transport import delta
from qrefit._transport.buffers import Buffers, Opened, host_id
from qrefit._transport.wire import Message, Payload


class Keeper:
    """A rank's hold on the image.

    The first rank of each host owns the image and writes it. The host's other ranks open it.
    """

    def __init__(self, receiver: Receiver, rank_id: str) -> None:
        self._receiver, self._id = receiver, rank_id
        self._layout = ImageLayout(receiver.manifest)
        self._memory: Buffers | Opened | None = None
        self._owns = False
        self.image: HeldImage | None = None

    def _on_gpu(self, place: str) -> bool:
        device, size = self._receiver.device, self._layout.nbytes
        if device.type != "cuda" or place != "auto":
            return device.type == "cuda" and place == "gpu"
        # A full sync keeps what it overwrites until it commits.
        if torch.cuda.mem_get_info(device)[0] > 2 * size + (2 << 30):
            return True
        self._receiver.notices.add("The GPU has no room for an image of {:.1f} GB, so it goes to the host.", size / 1e9)
        return False

    def create(self, message: Message) -> Message:
        self.drop(message)
        peers = [rank["id"] for rank in message["ranks"] if rank["host"] == host_id()]
        if peers[0] != self._id:
            return {}
        device, size, on_gpu = self._receiver.device, self._layout.nbytes, self._on_gpu(message["place"])
        offer = None
        if peers[1:]:
            self._memory = Buffers("cuda" if on_gpu else "shm", size, device, count=1)
            storage, offer = self._memory.tensors[0], self._memory.offer()
        else:
            pin = device.type == "cuda" and not on_gpu
            storage = torch.empty(size, dtype=torch.uint8, device=device if on_gpu else "cpu", pin_memory=pin)
        self._owns, self.image = True, HeldImage(self._layout, storage)
        return {"host": host_id(), "offer": offer}

    def share(self, message: Message) -> Message:
        if not self._owns:
            self._memory = Opened(message["offers"][host_id()], self._receiver.device)
            self.image = HeldImage(self._layout, self._memory.tensors[0])
        return {}

    def open(self, message: Message) -> Message:
        if isinstance(self._memory, Buffers):
            self._memory.withdraw()
        self._held().open(keep=message["keep"])
        return {"place": "gpu" if self._held().bytes.is_cuda else "host", "nbytes": self._layout.nbytes}

    def _held(self) -> HeldImage:
        if self.image is None:
            raise SyncError("This rank holds no image.")
        return self.image

    def write(self, start: int, new: torch.Tensor) -> None:
        if self._owns:
            self._held().write(start, new)

    def apply(self, start: int, size: int, payload: Payload) -> None:
        if self._owns:
            self._held().apply(start, delta.decode(payload, size))

    def seal(self, message: Message) -> Message:
        return {"digest": digest(self._held().bytes), "changed": sorted(self._held().changed)} if self._owns else {}

    def parcels(self) -> list[Parcel] | None:
        if self.image is None:
            return None
        entries = self._receiver.manifest.entries
        runs = [Run(i, members_box(entries[i], 0, entries[i].count), at) for i, at in self._layout.starts.items()]
        return [Parcel(runs, self.image.bytes)]

    def rebuild(self, message: Message) -> Message:
        self._receiver.rebuild(self.parcels() or [], message["layers"])
        return {}

    def undo(self, message: Message) -> Message:
        whole = not self._owns or self._held().undo()
        self._receiver.wait()  # The other ranks read it next.
        return {"whole": whole}

    def drop(self, message: Message) -> Message:
        memory, self._memory, self.image, self._owns = self._memory, None, None, False
        if memory is not None:
            memory.close()
        return {}
