"""A staged or delta sync: the weights go into the sender's image, and the image goes to the engines afterwards."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from qrefit._link.attempt import Attempt
from qrefit._link.channel import GPU_BUCKET_BYTES, HOST_BUCKET_BYTES, Channel
from qrefit._link.replica import Replica
from qrefit._manifest import Manifest
from qrefit._sender import Bucket, Sender
from qrefit._sender.image import SenderImage
from qrefit._transport import delta
from qrefit._transport.wire import Message

_MAX_CHUNK_BYTES = 1 << 30
# Bytes that travel in a message pass through the engine's scheduler, and hold up its next token meanwhile.
_MESSAGE_BYTES = 16 << 20


class Stage:
    """What a link keeps between staged syncs. Without deltas, that is nothing."""

    def __init__(self, manifest: Manifest, place: str, bucket_bytes: int | None, *, deltas: bool) -> None:
        self._bucket_bytes = bucket_bytes
        self._manifest, self.place, self._deltas = manifest, place, deltas
        self._image: SenderImage | None = None

    def _new_image(self, chunk_bytes: int, gpu: torch.device | None) -> SenderImage:
        if gpu is not None and self.place != "host":
            try:
                return SenderImage(self._manifest, gpu, chunk_bytes)
            except torch.OutOfMemoryError:
                if self.place == "gpu":
                    raise
                warnings.warn("The trainer's GPU has no room for the image, so it goes to the host.", stacklevel=2)
        return SenderImage(self._manifest, torch.device("cpu"), chunk_bytes)

    def fill(self, sender: Sender, weights: Any, gpu: torch.device | None) -> SenderImage:
        budget = self._bucket_bytes or HOST_BUCKET_BYTES
        image = self._image or self._new_image(min(sender.buffer_size(budget), _MAX_CHUNK_BYTES), gpu)
        self._image = image if self._deltas else None
        size = sender.buffer_size(self._bucket_bytes or GPU_BUCKET_BYTES if image.bytes.is_cuda else budget)
        image.update(sender.buckets(weights, itertools.repeat(image.bytes.new_empty(size)), budget))
        return image

    def close(self) -> None:
        self._image = None


class StagedAttempt(Attempt):
    """A sync that goes through an image.

    Reading the weights waits for no engine, so a trainer can go on while `finish` sends.
    """

    def __init__(
        self, replicas: Sequence[Replica], channel: Channel, sender: Sender, terms: Message, stage: Stage
    ) -> None:
        super().__init__(replicas, channel, sender, terms | {"image": stage.place})
        self._stage = stage

    def _read(self, weights: Any) -> None:
        self._image = self._stage.fill(self._sender, weights, self._channel.gpu)

    def _send_whole(
        self, start: int, chunk: torch.Tensor, buffers: Iterator[torch.Tensor], replicas: Sequence[Replica]
    ) -> None:
        while len(chunk):
            buffer = next(buffers)
            piece = chunk[:_MESSAGE_BYTES] if any(replica.by_message for replica in replicas) else chunk
            buffer[: len(piece)].copy_(piece)
            if buffer.is_cuda:
                torch.cuda.current_stream(buffer.device).synchronize()
            message = {"op": "chunk", "start": start, "nbytes": len(piece), "base": None}
            self._send_bucket(message, Bucket(buffer, [], len(piece)), replicas)
            start, chunk = start + len(piece), chunk[len(piece) :]

    def _send_rest(self) -> Message:
        image = self._image
        self._await_begin()
        buffers: Iterator[torch.Tensor] = self._free_buffers()
        for start, chunk, changes in image.chunks():
            current = [replica for replica in self._standing() if replica.replies["begin"]["base"] == image.base]
            coded = delta.encode(changes) if changes is not None and current else b""
            by_delta = current if 0 < len(coded) < len(chunk) else []
            if whole := [replica for replica in self._standing() if replica not in by_delta]:
                self._send_whole(start, chunk, buffers, whole)
            else:
                self.bytes_sent += len(coded)
            message = {"op": "chunk", "start": start, "nbytes": len(chunk), "base": image.base}
            message |= {"token": "", "buffer": 0, "attempt": self._id}
            self._pending += [replica.post(message, coded) for replica in by_delta]
        del self._image
        return {"image": image.digest}
