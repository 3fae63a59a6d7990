"""The movers `gloo` and `nccl`: a `torch.distributed` group of two ranks, known to no default group."""

import concurrent.futures
import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from qrefit._transport.cargo import Cargo, Filling, chunks, on_stream, own_stream
from qrefit._transport.control import TICK, Control, listen_on
from qrefit._transport.memory import with_room
from qrefit._transport.threads import in_background
from qrefit._transport.wire import Message

T = TypeVar("T")

_LARGEST_CHUNK = {"gloo": 4 << 20, "nccl": 64 << 20}
_ABORT_SECONDS = 1
_UNUSED_TAG = (1 << 31) - 1
_ENVIRONMENT = threading.Lock()


@contextlib.contextmanager
def as_os_error() -> Iterator[None]:
    """Turns a back end's error into an `OSError` with its first line. The others are a C++ stack."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(str(error).partition("\n")[0]) from None


def within(seconds: float, work: Callable[[], T]) -> T:
    """The result of `work`, which is left behind on its thread if it takes longer than `seconds`.

    A group's timeout does not cover NCCL's first connection, nor a store whose server accepts and then says nothing.
    """
    future = in_background("qrefit-group", work)
    if not concurrent.futures.wait([future], seconds).done:
        raise OSError(f"a member of the group did not take part within {seconds:g} s")
    with as_os_error():
        return future.result()


@contextlib.contextmanager
def environment(name: str, value: str) -> Iterator[None]:
    """Sets a variable while a library object that has no other way to be told is made."""
    with _ENVIRONMENT:
        before, os.environ[name] = os.environ.get(name), value
        try:
            yield
        finally:
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before


def new_backend(kind: str, store: Any, rank: int, world: int, host: str, timeout: float) -> Any:
    """One rank of a `gloo` or `nccl` group. Gloo listens on `host` alone; NCCL follows NCCL_SOCKET_IFNAME."""
    backends: Any = dist
    if kind == "nccl":
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=timeout)
        with environment("TORCH_NCCL_BLOCKING_WAIT", "1"):  # By default a failed NCCL call ends the process.
            return backends.ProcessGroupNCCL(store, rank, world, options)
    options = backends.ProcessGroupGloo._Options()
    options._timeout = timedelta(seconds=timeout)
    options._devices = [backends.ProcessGroupGloo.create_device(hostname=host)]
    return backends.ProcessGroupGloo(store, rank, world, options)


class _End:
    """One rank of the pair. Its calls run on a thread, while the caller watches the control socket and the clock."""

    def __init__(self, kind: str, control: Control, device: torch.device, rank: int, store: Callable[[], Any]) -> None:
        self._kind, self._control, self._peer = kind, control, 1 - rank
        self._device = device if kind == "nccl" else torch.device("cpu")
        self._stream, self._closed = own_stream(device), False
        self._buffers = [torch.empty(0, dtype=torch.uint8)] * 2
        # NCCL counts from when an operation is posted, which may be many chunks before its turn.
        timeout = 86400 if kind == "nccl" else control.lease
        self._backend = self._watch(lambda: new_backend(kind, store(), rank, 2, control.host, timeout))

    def _watch(self, work: Callable[[], T]) -> T:
        def on_own_stream() -> T:
            if self._stream is not None:  # A new thread starts on the first GPU.
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            return work()

        self._moved = time.monotonic()
        self._running = future = in_background("qrefit-group", on_own_stream)
        while not concurrent.futures.wait([future], TICK).done:
            self._control.check()
            if time.monotonic() - self._moved > self._control.lease:
                raise OSError(f"nothing moved over {self._kind} for {self._control.lease:g} s")
        if future.exception() is not None:
            self._control.check(TICK)  # The other end's reason says more than a reset connection does.
        with as_os_error():
            return future.result()

    def _finish(self, operation: Any) -> None:
        operation.wait()
        if self._kind == "nccl" and self._stream is not None:
            self._stream.synchronize()
        self._moved = time.monotonic()

    def close(self) -> None:
        backend, running, buffers = self._backend, self._running, self._buffers
        self._closed, self._backend, self._buffers = True, None, []
        del self._running  # Its result or its traceback may hold the back end, and with it the ports.

        def abort() -> None:
            if self._kind == "nccl":
                backend.abort()
            elif not running.done():  # Gloo's `abort` does nothing, but one wait that times out fails all others.
                with contextlib.suppress(RuntimeError):
                    backend.recv([torch.empty(1)], self._peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
            concurrent.futures.wait([running])
            buffers.clear()  # Only now can no late chunk land in them.

        with contextlib.suppress(OSError):
            within(_ABORT_SECONDS, abort)


class Sender(_End):
    """The giver's end. It serves the store, on the address at which the lane reached it."""

    def __init__(self, kind: str, control: Control, device: torch.device) -> None:
        listener, token, timeout = listen_on(control.host), secrets.token_hex(16), timedelta(seconds=control.lease)
        port = listener.getsockname()[1]
        store = dist.TCPStore(control.host, port, None, True, timeout, False, master_listen_fd=listener.detach())
        control.send({"port": port, "token": token})
        super().__init__(kind, control, device, 0, lambda: dist.PrefixStore(token, store))

    def give(self, header: Message, cargo: Cargo) -> None:
        backend = self._backend

        def check_open() -> None:
            if self._closed:
                raise OSError("the lane was closed")

        def send() -> None:
            operations = []
            for tag, chunk in enumerate(chunks(len(cargo.data), _LARGEST_CHUNK[self._kind])):
                cargo.wait_for(chunk.stop, check_open)
                operations.append(backend.send([cargo.data[chunk].to(self._device)], self._peer, tag))
                self._moved = time.monotonic()
            for operation in operations:
                self._finish(operation)

        self._control.send(header)
        self._watch(send)


class Receiver(_End):
    """The lane's end. Gloo delivers into host memory, and NCCL onto the GPU."""

    def __init__(self, kind: str, control: Control, device: torch.device) -> None:
        offer, timeout = control.receive(), timedelta(seconds=control.lease)
        host = control.host if control.is_near else control.socket.getpeername()[0]

        def store() -> Any:
            return dist.PrefixStore(offer["token"], dist.TCPStore(host, offer["port"], timeout=timeout))

        super().__init__(kind, control, device, 1, store)

    def place(self, header: Message) -> torch.Tensor:
        self._buffers.reverse()
        if len(self._buffers[0]) < header["size"]:
            # Memory from another stream's pool may still be in use by kernels that are queued there.
            with on_stream(self._stream):
                self._buffers[0] = torch.empty(with_room(header["size"]), dtype=torch.uint8, device=self._device)
        return self._buffers[0][: header["size"]]

    def fill(self, data: torch.Tensor, filling: Filling) -> None:
        backend, pieces = self._backend, chunks(len(data), _LARGEST_CHUNK[self._kind])

        def receive() -> None:
            operations = [backend.recv([data[chunk]], self._peer, tag) for tag, chunk in enumerate(pieces)]
            for chunk, operation in zip(pieces, operations, strict=True):
                self._finish(operation)
                filling.advance(chunk.stop)

        self._watch(receive)
