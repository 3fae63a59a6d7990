"""Buckets to the ranks of several engines at once, over a `torch.distributed` group of the link's own.

The group is known to no default group, so it can be given up and formed again when an engine dies or joins.
"""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from qrefit._transport.wire import Message


def _address_towards(host: str) -> str:
    """This host's address on the route to another. Connecting a datagram socket sends nothing."""
    family, _, _, _, peer = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return str(probe.getsockname()[0])


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise OSError(str(error).partition("\n")[0]) from None


@contextlib.contextmanager
def _nccl_errors_raise() -> Iterator[None]:
    """By default a failed NCCL call ends the process. A group reads this setting when it is made."""
    name, before = "TORCH_NCCL_BLOCKING_WAIT", dict(os.environ)
    os.environ[name] = "1"
    try:
        yield
    finally:
        os.environ.pop(name)
        os.environ.update({name: before[name]} if name in before else {})


class _Group:
    def __init__(self) -> None:
        self._backend: Any = None

    def _join(self, store: Any, offer: Message, rank: int) -> None:
        timeout, store = timedelta(seconds=offer["timeout"]), dist.PrefixStore(offer["token"], store)
        backends: Any = dist
        if offer["backend"] == "nccl":
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = timeout
            with _nccl_errors_raise():
                self._backend = backends.ProcessGroupNCCL(store, rank, offer["world"], options)
        else:
            options = backends.ProcessGroupGloo._Options()
            options._timeout = timeout
            options._devices = [backends.ProcessGroupGloo.create_device(hostname=_address_towards(offer["address"]))]
            self._backend = backends.ProcessGroupGloo(store, rank, offer["world"], options)

    def _broadcast(self, tensor: torch.Tensor) -> None:
        """After a failure the group is closed, which tells the members that are still waiting on this one."""
        if self._backend is None:
            raise OSError("the group was given up")
        try:
            with _as_os_error():
                self._backend.broadcast([tensor]).wait()
                if tensor.is_cuda:
                    torch.cuda.current_stream(tensor.device).synchronize()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.abort()


class Root(_Group):
    """The trainer's end. Its store listens only on the address that leads to `engine_host`."""

    def __init__(self, engine_host: str, buffer: torch.Tensor, world: int, timeout: float) -> None:
        super().__init__()
        address = _address_towards(engine_host)
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port, self.token = listener.getsockname()[1], secrets.token_hex(16)
        self.offer = {"token": self.token, "address": address, "port": port, "world": world, "timeout": timeout}
        self.offer |= {"backend": "nccl" if buffer.is_cuda else "gloo", "size": len(buffer)}
        with _as_os_error():
            self._store: Any = dist.TCPStore(
                address, port, None, True, timedelta(seconds=timeout), False, master_listen_fd=listener.detach()
            )

    def join(self) -> None:
        with _as_os_error():
            self._join(self._store, self.offer, 0)

    def send(self, bucket: torch.Tensor) -> None:
        self._broadcast(bucket)

    def close(self) -> None:
        super().close()
        self._store = None


class Member(_Group):
    """One rank's end. A bucket is rebuilt before the next is received, so one buffer is enough."""

    def __init__(self, offer: Message, rank: int, device: torch.device) -> None:
        super().__init__()
        buffer = torch.empty(offer["size"], dtype=torch.uint8, device=device if offer["backend"] == "nccl" else "cpu")
        self.tensors = [buffer, buffer]
        with _as_os_error():
            timeout = timedelta(seconds=offer["timeout"])
            self._join(dist.TCPStore(offer["address"], offer["port"], timeout=timeout), offer, rank)

    def receive(self, nbytes: int) -> None:
        self._broadcast(self.tensors[0][:nbytes])
