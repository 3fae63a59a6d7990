"""A trainer rank's end of its lanes: its buckets or its image, and the giver from which engines pull them."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal

import torch

from qrefit._kernels.compare import digest
from qrefit._link.deltas import MAX_CODERS, Deltas
from qrefit._link.options import Options
from qrefit._manifest import Manifest
from qrefit._plan.boxes import Parcel, Share, cut
from qrefit._sender import Sender, Source
from qrefit._sender.image import SenderImage
from qrefit._transport.giver import Cargo, Giver, Refused, Shelf
from qrefit._transport.memory import SharedMemory
from qrefit._transport.threads import Crew
from qrefit._transport.wire import Message

# On a GPU a message costs as much as moving a gigabyte. Elsewhere smaller buckets overlap better.
GPU_BUCKET_BYTES = 2 << 30
HOST_BUCKET_BYTES = 256 << 20
MAX_DELTA_ROUND_BYTES = 1 << 30  # A delta's positions are 32-bit numbers.
_CPU = torch.device("cpu")


class Outlet:
    """What one trainer rank gives to engines. `shares` are those of all the link's engine ranks, by name."""

    def __init__(self, manifest: Manifest, options: Options) -> None:
        self._entries, self._options = manifest.entries, options
        self.makes_deltas = options.delta
        self.packs_deltas = False  # Those of the image that it has last offered.
        self._coders = Crew("qrefit-coder", MAX_CODERS)
        self._shelf = Shelf(("number",), alive=True)
        self._giver: Giver | None = None
        self._buffers: list[SharedMemory] = []
        self._image: tuple[int, SenderImage] | None = None  # Kept for deltas, with the source's epoch.
        self.shares: dict[str, Share] = {}
        self.gpu: torch.device | None = None
        self.note_gpu()

    def note_gpu(self) -> None:
        """Keeps the trainer's GPU, once it has used one. Each thread has a current device of its own."""
        wanted = self._options.transport == "cuda" and torch.cuda.is_available()
        if self.gpu is None and (wanted or torch.cuda.is_initialized()):
            self.gpu = torch.device("cuda", torch.cuda.current_device())

    def new_giver(self) -> Giver:
        """One with a new secret. The lanes of the last fail."""
        if self._giver is not None:
            self._giver.close()
        self._giver = Giver(self._shelf, self._options.lease_seconds, self.gpu or _CPU)
        return self._giver

    def buffers(self, kind: Literal["cuda", "shm", "plain"], on_gpu: bool, size: int, count: int) -> list[SharedMemory]:
        """Memory for the buckets. It is kept from sync to sync, so that lanes open it once."""
        device = self.gpu if on_gpu and self.gpu is not None else _CPU
        if [(each.kind, each.tensor.device, len(each.tensor)) for each in self._buffers] != [
            (kind, device, size)
        ] * count:
            self.free_buffers()
            self._buffers = [SharedMemory(kind, size, device) for _ in range(count)]
        return self._buffers

    def _share_of(self, request: Message) -> Share:
        if request.get("share") not in self.shares:
            raise Refused("the trainer does not know this rank's share")
        return self.shares[request["share"]]

    def offer_bucket(self, attempt: str, number: int, bucket: Parcel, memory: SharedMemory) -> None:
        """A lane that can borrow the buffer gets all of it, and reads its own part. Others get that part cut out."""

        def make(request: Message, lends: str | None) -> Cargo:
            if lends in ("local", memory.kind) and not request.get("exact"):
                return Cargo({"runs": bucket.runs}, bucket.data, memory)
            parcel = cut(self._entries, bucket, self._share_of(request))
            return Cargo({"runs": parcel.runs}, parcel.data, memory if parcel is bucket else None)

        self._shelf.put({"attempt": attempt, "number": number}, make)

    def await_reading(self, attempt: str, number: int, ranks: Sequence[str], replies: Sequence[Future[None]]) -> bool:
        """Whether these ranks are done with a bucket before `replies` say so. Each then asks for the second next."""
        return self._shelf.await_ranks({"attempt": attempt, "number": number + 2}, ranks, replies)

    def withdraw_bucket(self, attempt: str, number: int) -> None:
        self._shelf.remove({"attempt": attempt, "number": number})

    def _new_image(self, source: Source, round_bytes: int, on_gpu: int) -> SenderImage:
        place = self._options.image_on
        if self.gpu is not None and place != "host":
            try:
                return SenderImage(self._entries, source.image_runs(on_gpu), self.gpu)
            except torch.OutOfMemoryError:
                if place == "gpu":
                    raise
                warnings.warn("The trainer's GPU has no room for the image, so it goes to the host.", stacklevel=2)
        return SenderImage(self._entries, source.image_runs(round_bytes), _CPU)

    def offer_image(
        self,
        attempt: str,
        source: Source,
        weights: Any,
        lane_bytes: int | None,
        guard: Callable[[], AbstractContextManager[None]],
    ) -> SenderImage:
        """Quantizes the weights into the image. With several ranks it is a collective call.

        An image on the GPU has rounds of `lane_bytes`, if that is given. On the host, the GPU may be short of memory.
        """
        asked = self._options.bucket_bytes
        round_bytes = min(asked or HOST_BUCKET_BYTES, MAX_DELTA_ROUND_BYTES)
        if lane_bytes and self.makes_deltas:
            lane_bytes = min(lane_bytes, MAX_DELTA_ROUND_BYTES)
        with guard():
            if self._image is None or self._image[0] != source.epoch:
                self._image = None
                self._image = source.epoch, self._new_image(source, round_bytes, lane_bytes or round_bytes)
            image = self._image[1]
            self._image = self._image if self.makes_deltas else None
            # A source of one rank fills buckets of any size, and on a GPU it is faster with large ones.
            larger = image.device.type == "cuda" and isinstance(source, Sender) and not asked
            size = source.buffer_size(GPU_BUCKET_BYTES if larger else round_bytes)
            buffer = torch.empty(size, dtype=torch.uint8, device=image.device)
            image.open()
        for bucket in source.buckets(weights, (buffer for _ in itertools.count()), round_bytes):
            with guard():
                image.take(bucket)
        with guard():
            image.seal(attempt)
        deltas = Deltas(image, self._coders)
        self.packs_deltas, make = deltas.packs, partial(self._of_image, image, deltas)
        for number in range(len(image.rounds)):
            self._shelf.put({"attempt": attempt, "number": number}, make)
        return image

    def _of_image(self, image: SenderImage, deltas: Deltas, request: Message, lends: str | None) -> Cargo:
        number, share, base = request["number"], self._share_of(request), request.get("base")
        if base is not None and base == image.base and (coded := deltas.cargo(number, request["share"], share)):
            return coded
        parcel = image.part(number, share)
        return Cargo({"runs": parcel.runs} | ({"digest": digest(parcel.data)} if parcel.runs else {}), parcel.data)

    def end(self, attempt: str) -> None:
        self._shelf.end(attempt)
        if self._image is not None:
            self._image[1].forget_changes()

    def free_buffers(self) -> None:
        while self._buffers:
            self._buffers.pop().close()

    def close(self) -> None:
        if self._giver is not None:
            self._giver.close()
        self._coders.close()
        self.free_buffers()
        self._image = None
