"""Chooses how buckets reach a link's engines, and owns the buffers."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from qrefit._errors import SyncError
from qrefit._link.fanout import Fanout
from qrefit._link.replica import Replica
from qrefit._sender import Bucket, Sender
from qrefit._transport.buffers import Buffers, Kind

# On a GPU a message costs as much as moving a gigabyte. Elsewhere smaller buckets overlap better.
GPU_BUCKET_BYTES = 2 << 30
HOST_BUCKET_BYTES = 256 << 20
_NAMES = {"cuda": "CUDA IPC", "shm": "Shared memory"}


def _attach(replica: Replica, buffers: Buffers) -> None:
    """An engine that does not answer drops out of the attempt. That says nothing against the transport."""
    try:
        replica.call({"op": "attach", **buffers.offer()})
    except SyncError as error:
        if replica.status.state != "unknown":
            raise
        replica.error = str(error)
    else:
        replica.attached = True


class Channel:
    """The way by which a link's buckets travel: the fastest transport that works, unless the user named one."""

    def __init__(self, sender: Sender, bucket_bytes: int | None, transport: str, timeout: float) -> None:
        self._sender, self._bucket_bytes, self._transport = sender, bucket_bytes, transport
        self._failed: set[Kind] = set()
        self.buffers: Buffers | None = None
        self._fanout = Fanout(timeout) if transport == "broadcast" else None
        self.gpu: torch.device | None = None
        self.note_gpu()

    def note_gpu(self) -> None:
        """Keeps the trainer's GPU, once it has one. Each thread has a current device of its own."""
        if self.gpu is None and torch.cuda.is_initialized():
            self.gpu = torch.device("cuda", torch.cuda.current_device())

    @property
    def token(self) -> str:
        return self._fanout.token if self._fanout else self.buffers.token if self.buffers else ""

    def bucket_bytes(self, on_gpu: bool = False) -> int:
        return self._bucket_bytes or (GPU_BUCKET_BYTES if on_gpu else HOST_BUCKET_BYTES)

    def _kinds(self, replicas: Sequence[Replica]) -> list[Kind]:
        if all(replica.is_local for replica in replicas):
            return ["local"]
        if self._fanout:
            return ["broadcast"]
        near = [replica for replica in replicas if replica.is_near]
        usable: dict[Kind, bool] = {
            # A trainer that has not touched its GPU should not get a context on it for this.
            "cuda": bool(near) and all(r.device_type == "cuda" for r in near) and torch.cuda.is_initialized(),
            "shm": bool(near),
            "bytes": True,
        }
        if self._transport != "auto":
            return [kind for kind in usable if kind == self._transport]
        return [kind for kind in usable if usable[kind] and kind not in self._failed]

    def open(self, replicas: Sequence[Replica]) -> Buffers:
        """The buffers, made anew if an engine that should have them open does not."""
        shared = self.buffers is not None and self.buffers.kind in _NAMES
        if self.buffers and not (shared and any(replica.is_near and not replica.attached for replica in replicas)):
            return self.buffers
        for kind in self._kinds(replicas):
            self.close(replicas)
            try:
                return self._share(kind, replicas)
            except (OSError, SyncError) as error:
                cause = f"{_NAMES.get(kind, kind)} does not reach the engine: {error}"
                self.close(replicas)
                if self._transport != "auto" or kind not in _NAMES:
                    raise SyncError(cause) from error
                self._failed.add(kind)
                warnings.warn(f"{cause}. Buckets take a slower way.", stacklevel=2)
        raise SyncError("No transport reaches the engine.")

    def _share(self, kind: Kind, replicas: Sequence[Replica]) -> Buffers:
        on_gpu = kind == "cuda" or (kind == "local" and replicas[0].device_type == "cuda")
        if kind == "broadcast":
            # NCCL cannot join two processes on one GPU, and engines on other hosts are what it is for.
            on_gpu = torch.cuda.is_initialized() and all(r.device_type == "cuda" and not r.is_near for r in replicas)
        if on_gpu and not torch.cuda.is_available():
            raise OSError("the trainer has no GPU")
        device = (self.gpu or torch.device("cuda", torch.cuda.current_device())) if on_gpu else torch.device("cpu")
        buffers = self.buffers = Buffers(kind, self._sender.buffer_size(self.bucket_bytes(on_gpu)), device)
        try:
            for replica in replicas if kind in _NAMES else ():
                if replica.error is None and (replica.is_near or (self._transport != "auto" and not replica.is_local)):
                    _attach(replica, buffers)
        finally:
            buffers.withdraw()
        return buffers

    def carry(self, bucket: Bucket, replicas: Sequence[Replica]) -> dict[Replica, Any]:
        """Brings a bucket within each engine's reach, and returns what has to travel with its message."""
        if self._fanout:
            self._fanout.send(bucket, replicas)
        filled, standing = bucket.buffer[: bucket.nbytes], [replica for replica in replicas if replica.error is None]
        raw = filled.cpu().numpy().data if any(replica.by_message for replica in standing) else b""
        return {replica: filled if replica.is_local else b"" if replica.attached else raw for replica in standing}

    def close(self, replicas: Sequence[Replica]) -> None:
        buffers, self.buffers = self.buffers, None
        if self._fanout:
            self._fanout.close()
        for replica in replicas:
            if buffers and replica.attached:
                replica.tell({"op": "detach", "token": buffers.token})
            replica.attached = False
        if buffers:
            buffers.close()
