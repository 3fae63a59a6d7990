"""Buckets to the ranks of several engines at once, over a `torch.distributed` group of the link's own.

The group is known to no default group, so it can be given up and formed again when an engine dies or joins.
"""

import concurrent.futures
import contextlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from qrefit._transport.threads import in_background
from qrefit._transport.wire import Message

T = TypeVar("T")

# As multiples of the group's timeout. The first is above 1, since a back end's own error says more than ours.
_CALL_TIMEOUTS = 1.25
_ABORT_TIMEOUTS = 0.125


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


def _within(seconds: float, work: Callable[[], T]) -> T:
    """Leaves `work` behind if it takes longer.

    A group's timeout does not cover NCCL's first connection, nor a store whose server accepts and then says nothing.
    """
    future = in_background("qrefit-broadcast", work)
    if not concurrent.futures.wait([future], seconds).done:
        raise OSError(f"a member of the group did not take part within {seconds:g} s")
    with _as_os_error():
        return future.result()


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


def _new_backend(store: Any, offer: Message, rank: int) -> Any:
    timeout, store = timedelta(seconds=offer["timeout"]), dist.PrefixStore(offer["token"], store)
    backends: Any = dist
    if offer["backend"] == "nccl":
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = timeout
        with _nccl_errors_raise():
            return backends.ProcessGroupNCCL(store, rank, offer["world"], options)
    options = backends.ProcessGroupGloo._Options()
    options._timeout = timeout
    options._devices = [backends.ProcessGroupGloo.create_device(hostname=_address_towards(offer["address"]))]
    return backends.ProcessGroupGloo(store, rank, offer["world"], options)


class _Group:
    """One end of a group. No call outlasts `timeout` by much, whatever the other ends do."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._backend: Any = None

    def _join(self, store: Callable[[], Any], offer: Message, rank: int) -> None:
        self._backend = _within(_CALL_TIMEOUTS * self._timeout, lambda: _new_backend(store(), offer, rank))

    def _broadcast(self, tensor: torch.Tensor) -> None:
        """After a failure the group is closed, which tells the members that are still waiting on this one."""
        if (backend := self._backend) is None:
            raise OSError("the group was given up")
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

        def take_part() -> None:
            if stream is not None:  # A new thread starts on the first GPU.
                torch.cuda.set_device(tensor.device)
                torch.cuda.set_stream(stream)
            backend.broadcast([tensor]).wait()
            if stream is not None:
                stream.synchronize()

        try:
            _within(_CALL_TIMEOUTS * self._timeout, take_part)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            with contextlib.suppress(OSError):
                _within(_ABORT_TIMEOUTS * self._timeout, backend.abort)


class Root(_Group):
    """The trainer's end. Its store listens only on the address that leads to the engines."""

    def __init__(self, engine_hosts: Sequence[str], buffer: torch.Tensor, world: int, timeout: float) -> None:
        super().__init__(timeout)
        # An engine on this host reaches any of its addresses, and one on another host none that is loopback.
        address = min(map(_address_towards, engine_hosts), key=lambda each: ipaddress.ip_address(each).is_loopback)
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port, self.token = listener.getsockname()[1], secrets.token_hex(16)
        self.offer = {"token": self.token, "address": address, "port": port, "world": world, "timeout": timeout}
        self.offer |= {"backend": "nccl" if buffer.is_cuda else "gloo", "size": len(buffer)}
        with _as_os_error():
            self._store: Any = dist.TCPStore(
                address, port, None, True, timedelta(seconds=timeout), False, master_listen_fd=listener.detach()
            )

    def join(self) -> None:
        store = self._store
        self._join(lambda: store, self.offer, 0)

    def send(self, bucket: torch.Tensor) -> None:
        self._broadcast(bucket)

    def close(self) -> None:
        super().close()
        self._store = None


class Member(_Group):
    """One rank's end. A bucket is rebuilt before the next is received, so one buffer is enough."""

    def __init__(self, offer: Message, rank: int, device: torch.device) -> None:
        super().__init__(offer["timeout"])
        buffer = torch.empty(offer["size"], dtype=torch.uint8, device=device if offer["backend"] == "nccl" else "cpu")
        self.tensors = [buffer, buffer]
        timeout = timedelta(seconds=offer["timeout"])
        self._join(lambda: dist.TCPStore(offer["address"], offer["port"], timeout=timeout), offer, rank)

    def receive(self, nbytes: int) -> None:
        self._broadcast(self.tensors[0][:nbytes])
