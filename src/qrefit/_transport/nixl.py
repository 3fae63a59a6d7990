"""The mover `nixl`: the lane reads chunks out of a ring of memory that the giver has registered.

NIXL has no read-only registration. So the giver registers only a ring of the lane's own, and never a cargo, and the
lane tells the giver nothing about its buffers.
"""

import base64
import collections
import importlib
import importlib.util
import logging
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from qrefit._transport.cargo import Cargo, Filling, chunks, copy_now, on_stream, own_stream
from qrefit._transport.control import Control
from qrefit._transport.groups import environment
from qrefit._transport.memory import with_room
from qrefit._transport.wire import Message

_LARGEST_CHUNK = 4 << 20
_SLOTS = 8
_SLOT_BYTES = (4 << 10, 256 << 10, _LARGEST_CHUNK)
# Reads that are under way together complete together over TCP, and a relay would wait for all of them.
_READS_AHEAD = 2
_NAP_SECONDS = 0.0001


def package() -> str | None:
    """The name under which NIXL is installed, found without importing it. `nixl` chooses among the others."""
    for name in ("nixl", "nixl_cu13", "nixl_cu12"):
        if (spec := importlib.util.find_spec(name)) and spec.origin:  # A mere folder of that name has no origin.
            return name
    return None


def _network_devices(host: str) -> str:
    """The RDMA ports, and the one interface that has this address. By default UCX listens on every interface."""
    names = [name for name, own in psutil.net_if_addrs().items() if any(each.address == host for each in own)]
    if not names:
        raise OSError(f"no interface has the address {host}; name one in UCX_NET_DEVICES")
    ports = Path("/sys/class/infiniband").glob("*/ports/*")
    return ",".join([names[0], *(f"{port.parents[1].name}:{port.name}" for port in ports)])


class _End:
    """An agent of one lane's own. It has no progress thread, since that would spin on a core between syncs."""

    def __init__(self, control: Control, device: torch.device) -> None:
        self._control, self._device, self._stream = control, device, own_stream(device)
        self._registered: dict[int, tuple[torch.Tensor, Any]] = {}
        api = importlib.import_module(f"{package()}._api")
        if "NIXL_LOG_LEVEL" not in os.environ:
            logging.getLogger("nixl").setLevel(logging.WARNING)  # It prints two lines for each agent.
        devices = os.environ.get("UCX_NET_DEVICES") or _network_devices(control.host)
        with on_stream(self._stream), environment("UCX_NET_DEVICES", devices):
            self._agent = api.nixl_agent(secrets.token_hex(16), api.nixl_agent_config(enable_prog_thread=False))

    def _register(self, size: int) -> torch.Tensor:
        with on_stream(self._stream):
            tensor = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._registered[tensor.data_ptr()] = tensor, self._agent.register_memory(tensor)
        return tensor

    def _drive(self, count: int, step: Callable[[], int]) -> None:
        """Calls `step`, which returns how many chunks are done, until all are. Each chunk has a lease."""
        done, moved = 0, time.monotonic()
        while (now_done := step()) < count:
            if now_done > done:
                done, moved = now_done, time.monotonic()
            elif time.monotonic() - moved > self._control.lease:
                raise OSError(f"nothing moved over nixl for {self._control.lease:g} s")
            else:
                time.sleep(_NAP_SECONDS)

    def close(self) -> None:
        self._agent = None  # First, so that no late chunk lands in memory that has another use by then.
        self._registered = {}


class Exposer(_End):
    """The giver's end. It says how many chunks are `ready`, and reuses a slot once the lane has `read` its chunk."""

    def __init__(self, kind: str, control: Control, device: torch.device) -> None:
        super().__init__(control, device)
        self._ring = torch.empty(_SLOTS, 0, dtype=torch.uint8)

    def _new_ring(self, size: int) -> Message:
        """Most lanes to replicas carry nothing but their probe, so a ring grows only when a chunk needs it to."""
        slot = next(slot for slot in _SLOT_BYTES if slot >= size)
        self._ring = ring = self._register(_SLOTS * slot).view(_SLOTS, slot)
        metadata = base64.b64encode(self._agent.get_agent_metadata()).decode()
        return {"agent": metadata, "address": ring.data_ptr(), "slot": slot, "gpu": ring.device.index}

    def give(self, header: Message, cargo: Cargo) -> None:
        pieces, ready, read = chunks(len(cargo.data), _LARGEST_CHUNK), 0, 0
        if pieces and pieces[0].stop > self._ring.shape[1]:
            header |= {"ring": self._new_ring(pieces[0].stop)}

        def step() -> int:
            nonlocal ready, read
            while ready < min(len(pieces), read + _SLOTS) and cargo.has(pieces[ready].stop):
                source = cargo.data[pieces[ready]]
                copy_now(self._ring[ready % _SLOTS, : len(source)], source, self._stream)
                ready += 1
                self._control.send({"ready": ready})
            self._agent.get_new_notifs()  # Without RDMA, this is the call that answers reads.
            if read < len(pieces) and (message := self._control.poll(0)):
                read = message["read"]
            return read

        self._control.send(header)
        self._drive(len(pieces), step)


class Reader(_End):
    """The lane's end. It reads onto its own device."""

    def __init__(self, kind: str, control: Control, device: torch.device) -> None:
        super().__init__(control, device)
        self._buffers = [self._register(with_room(0)) for _ in range(2)]
        self._reads: collections.deque[Any] = collections.deque()

    def place(self, header: Message) -> torch.Tensor:
        if "ring" in header:
            self._offer = header["ring"]
            with on_stream(self._stream):
                self._peer = self._agent.add_remote_agent(base64.b64decode(self._offer["agent"]))
        self._buffers.reverse()
        if len(self._buffers[0]) < header["size"]:
            self._agent.deregister_memory(self._registered.pop(self._buffers[0].data_ptr())[1])
            self._buffers[0] = self._register(with_room(header["size"]))
        return self._buffers[0][: header["size"]]

    def fill(self, data: torch.Tensor, filling: Filling) -> None:
        pieces, posted, read = chunks(len(data), _LARGEST_CHUNK), 0, 0

        def step() -> int:
            nonlocal posted, read
            self._control.check()
            while posted < min(len(pieces), read + _READS_AHEAD) and self._control.poll(0):
                self._post(data[pieces[posted]], posted % _SLOTS)
                posted += 1
            while self._reads and (state := self._agent.check_xfer_state(self._reads[0])) != "PROC":
                if state != "DONE":
                    raise OSError("a NIXL read failed")
                self._reads.popleft().release()
                filling.advance(pieces[read].stop)
                read += 1
                self._control.send({"read": read})
            return read

        with on_stream(self._stream):  # UCX uses the calling thread's GPU.
            self._drive(len(pieces), step)

    def _post(self, target: torch.Tensor, slot: int) -> None:
        agent, gpu = self._agent, self._offer["gpu"]
        source = (self._offer["address"] + slot * self._offer["slot"], len(target), gpu or 0)
        remote = agent.get_xfer_descs([source], "DRAM" if gpu is None else "VRAM")
        self._reads.append(agent.initialize_xfer("READ", agent.get_xfer_descs(target), remote, self._peer))
        if agent.transfer(self._reads[-1]) == "ERR":
            raise OSError("a NIXL read could not be started")

    def close(self) -> None:
        self._reads.clear()  # Each cancels itself, and holds the agent until then.
        super().close()
