"""One rank's steps on its image. The coordinator's side of them is `Images`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from qrefit._errors import SyncError
from qrefit._kernels.changes import Changes
from qrefit._manifest import Entry
from qrefit._plan.boxes import Parcel, Run, Share, box_bytes, read_runs, share_bytes
from qrefit._receiver import Receiver
from qrefit._receiver.image import ShareImage
from qrefit._transaction.messages import Chunk, OnImage
from qrefit._transaction.pushed import HostImage
from qrefit._transport import delta, packed
from qrefit._transport.giver import Cargo
from qrefit._transport.hosts import host_id
from qrefit._transport.wire import Message


@dataclass(frozen=True, eq=False, kw_only=True)
class Decoded(Cargo):
    """A delta, with its checked runs and the changes that it lists."""

    runs: list[Run]
    changes: Changes


def _runs_of(entries: Sequence[Entry], cargo: Cargo) -> tuple[list[Run], int]:
    """A parcel's checked runs, and where they end."""
    is_delta = cargo.note.get("delta") or "packed" in cargo.note
    runs = read_runs(entries, cargo.note.get("runs"), 2**31 - 1 if is_delta else len(cargo.data))
    return runs, max((offset + box_bytes(entries[index], box) for index, box, offset in runs), default=0)


class Keeper:
    """Holds a rank's image: of its own share, or for a trainer of the first release, its host's whole one."""

    def __init__(self, receiver: Receiver, rank_id: str) -> None:
        self._receiver, self._id = receiver, rank_id
        self._image: ShareImage | HostImage | None = None
        self._place = "auto"
        self._share: Share | None = None  # What a `ShareImage` holds.

    def handle(self, step: OnImage) -> Message:
        actions = (self.create, self.share, self.open, self.seal, self.rebuild, self.undo, self.drop)
        return next(action for action in actions if action.__name__ == step.action)(**step.arguments) or {}

    def _on_gpu(self, size: int) -> bool:
        device = self._receiver.device
        if device.type != "cuda" or self._place != "auto":
            return device.type == "cuda" and self._place == "gpu"
        # A full sync keeps what it overwrites until it commits.
        if torch.cuda.mem_get_info(device)[0] > 2 * size + (2 << 30):
            return True
        self._receiver.notices.add("The GPU has no room for an image of {:.1f} GB, so it goes to the host.", size / 1e9)
        return False

    def create(self, place: str, ranks: list[Message] | None) -> Message | None:
        """With `ranks`, a host's whole image. One of a share is made with its first parcel, when that is known."""
        self.drop()
        self._place = place
        if ranks is None:
            return None
        image = self._image = HostImage(self._receiver.manifest, self._receiver.device)
        peers = [rank["id"] for rank in ranks if rank["host"] == host_id()]
        reply = image.own(on_gpu=self._on_gpu(image.nbytes), alone=not peers[1:]) if peers[0] == self._id else {}
        return reply | {"nbytes": image.nbytes}

    def _whole(self) -> HostImage:
        if not isinstance(self._image, HostImage):
            raise SyncError("This rank holds no image.")
        return self._image

    def share(self, offers: Message) -> None:
        self._whole().share(offers)

    def open(self, keep: bool) -> Message:
        """Says whether the rank has come to need another share than the image holds."""
        self._receiver.learn()
        self.settle(keep)
        return {"stale": isinstance(self._image, ShareImage) and self._share != self._receiver.share()}

    def settle(self, keep: bool = False) -> None:
        """`keep` says whether what the image holds now must stay recoverable."""
        if self._image is not None:
            self._image.open(keep)

    def write(self, chunk: Chunk, data: torch.Tensor) -> None:
        self._whole().write(chunk.start, chunk.nbytes, data, is_delta=chunk.base is not None)
        self._receiver.wait()

    def decode(self, cargo: Cargo) -> Cargo:
        """What `stage` takes in place of a delta, whose bytes are on the host. Any thread may call it."""
        runs, size = _runs_of(self._receiver.manifest.entries, cargo)
        if not size:
            return cargo
        return Decoded(cargo.note, cargo.data, runs=runs, changes=delta.decode(cargo.data.numpy().data, size))

    def stage(self, number: int, cargos: Mapping[int, Cargo]) -> int:
        entries = self._receiver.manifest.entries
        if self._image is None:
            on_gpu = self._on_gpu(share_bytes(entries, self._receiver.share()))
            self._image = ShareImage(entries, self._receiver.device, on_gpu=on_gpu)
        assert isinstance(self._image, ShareImage)
        self._share = self._receiver.share()
        for source, cargo in cargos.items():
            new: Changes | torch.Tensor
            if isinstance(cargo, Decoded):
                runs, new = cargo.runs, cargo.changes
            else:
                runs, size = _runs_of(entries, cargo)
                new = cargo.data[:size]
                if "packed" in cargo.note:
                    new = packed.decode(cargo.note["packed"], cargo.data, size, self._receiver.device)
            if runs:
                self._image.stage((source, number), runs, new, cargo.note.get("digest", ""))
        self._receiver.wait()
        return sum(len(cargo.data) for cargo in cargos.values())

    def parcels(self) -> list[Parcel]:
        return [] if self._image is None else self._image.parcels()

    def seal(self) -> Message:
        """Raises unless the image is complete. Returns the layers that changed, and a whole image's digest."""
        self._receiver.require_covered(run for parcel in self.parcels() for run in parcel.runs)
        digest = self._image.digest() if isinstance(self._image, HostImage) else None
        return {"digest": digest, "changed": sorted(self._image.changed()) if self._image else []}

    def rebuild(self, layers: Collection[str] | None) -> None:
        self._receiver.rebuild(self.parcels(), layers)

    def undo(self) -> Message:
        whole = self._image is None or self._image.undo()
        self._receiver.wait()  # Other ranks may read it next.
        return {"whole": whole}

    def drop(self) -> None:
        image, self._image = self._image, None
        if image is not None:
            image.close()
