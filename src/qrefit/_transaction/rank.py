"""Carries out the coordinator's steps in one rank. A failure becomes a reply, and never leaves this module."""

import logging
import os
import time
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash

from qrefit._errors import QrefitError, SyncError
from qrefit._plan.boxes import Parcel, read_runs
from qrefit._receiver import Receiver
from qrefit._receiver.census import bits
from qrefit._transaction.keeper import Keeper
from qrefit._transaction.pulses import Address, start_pulse
from qrefit._transport.broadcast import Member
from qrefit._transport.buffers import Opened, host_id
from qrefit._transport.wire import Message, Payload

_log = logging.getLogger("qrefit")
# A trainer that died never closes its buffers, so the oldest make way. A link that lives offers new ones.
_MAX_OPENED = 2


class Rank:
    """One process of an engine, which carries out the coordinator's steps.

    `flush` drops the caches that depend on weights, and raises if it cannot.
    """

    def __init__(self, receiver: Receiver, flush: Callable[[], None]) -> None:
        self.receiver = receiver
        self._flush = flush
        self._opened: dict[str, Opened | Member] = {}
        self._id = uuid.uuid4().hex
        self._inbox: dict[str, memoryview] = {}  # The one that is open, by its token.
        self._pulse: Address | None = None
        self._keeper = Keeper(receiver, self._id)

    def handle(self, message: Message, payload: Payload | torch.Tensor = b"") -> Message:
        started = time.perf_counter()
        try:
            op, on_image = message["op"].removeprefix("image_"), message["op"].startswith("image_")
            if "inbox" in message:
                payload = self._from_inbox(*message["inbox"])
            step = getattr(self._keeper, op) if on_image else getattr(self, f"_on_{op}")
            with torch.inference_mode(False):
                reply: Message = step(message, payload) if op in ("bucket", "chunk") else step(message)
        except (QrefitError, OSError) as error:
            if error.__cause__ is not None:
                _log.info("The cause of: %s", error, exc_info=error.__cause__)
            return {"error": str(error)}
        except Exception as error:
            _log.info("The step %s failed.", message.get("op"), exc_info=True)
            return {"error": f"The engine failed at `{message.get('op')}`: {type(error).__name__}: {error}"}
        return reply | {"seconds": time.perf_counter() - started}

    def _on_hello(self, message: Message) -> Message:
        manifest = self.receiver.manifest
        # The most that one bucket can need: all of the model, with each member aligned as a run of its own.
        limit = sum(entry.nbytes(1) * entry.count for entry in manifest.entries)
        place = {"id": self._id, "device": self.receiver.device.type, "host": host_id(), "pid": os.getpid()}
        scales = {"keeps_scales": True, "calibrated": self.receiver.is_calibrated()}
        return {"digest": manifest.digest, "max_payload": limit, **scales, **place}

    def _on_pulse(self, message: Message) -> Message:
        self._pulse = self._pulse or start_pulse(self._id)
        return {"address": self._pulse}

    def _on_manifest(self, message: Message) -> Message:
        return {"manifest": self.receiver.manifest.to_dict()}

    def _open(self, message: Message, make: Callable[[], Opened | Member]) -> Message:
        self._on_detach(message)
        self._opened[message["token"]] = make()
        while len(self._opened) > _MAX_OPENED:
            self._opened.pop(next(iter(self._opened))).close()
        return {}

    def _on_attach(self, message: Message) -> Message:
        return self._open(message, lambda: Opened(message, self.receiver.device))

    def _on_inbox(self, message: Message) -> Message:
        self._inbox = {message["token"]: Opened(message, self.receiver.device).tensors[0].numpy().data}
        return {}

    def _from_inbox(self, token: str, start: int, stop: int) -> memoryview:
        if token not in self._inbox:
            raise SyncError("This rank does not have the front end's inbox open.")
        return self._inbox[token][start:stop]

    def _on_join(self, message: Message) -> Message:
        rank = message["first"] + message["ids"].index(self._id)
        return self._open(message, lambda: Member(message, rank, self.receiver.device))

    def _on_receive(self, message: Message) -> Message:
        if not isinstance(member := self._opened.get(message["token"]), Member):
            raise SyncError("The engine is not in this link's broadcast group.")
        member.receive(message["nbytes"])
        return {}

    def _on_detach(self, message: Message) -> Message:
        if opened := self._opened.pop(message["token"], None):
            opened.close()
        return {}

    def _on_begin(self, message: Message) -> Message:
        place = self.receiver.begin(rollback=message["rollback"], verify=message["verify"])
        return {"rollback": place, "attached": message["token"] in self._opened, "dropped": self.receiver.dropped()}

    def _bytes(self, message: Message, payload: Payload | torch.Tensor) -> torch.Tensor:
        if isinstance(payload, torch.Tensor):
            found = payload
        elif len(payload):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That the bytes are read-only. They are only read.
                found = torch.frombuffer(payload, dtype=torch.uint8)
        elif message["token"] in self._opened:
            found = self._opened[message["token"]].tensors[message["buffer"]]
        else:
            raise SyncError("The engine does not have this link's buffers open.")
        if len(found) < message["nbytes"]:
            raise SyncError("A bucket is shorter than its message says.")
        return found[: message["nbytes"]]

    def _on_bucket(self, message: Message, payload: Payload | torch.Tensor) -> Message:
        data = self._bytes(message, payload)
        self.receiver.receive([Parcel(read_runs(self.receiver.manifest.entries, message["runs"], len(data)), data)])
        return {}

    def _on_chunk(self, message: Message, payload: Any) -> Message:
        if message["base"] is None:
            self._keeper.write(message["start"], self._bytes(message, payload))
        else:
            self._keeper.apply(message["start"], message["nbytes"], payload)
        self.receiver.wait()
        return {}

    def _on_vote(self, message: Message) -> Message:
        differing = self.receiver.vote(staged=message["image"] is not None)
        if not message["verify"]:
            self._flush()
        return {"differing": differing, "notices": self.receiver.notices.take()}

    def _on_roll_back(self, message: Message) -> Message:
        return {"whole": self.receiver.roll_back(self._keeper.parcels() if message["from_image"] else None)}

    def _on_end(self, message: Message) -> Message:
        if self._keeper.image is not None:
            self._keeper.image.open(keep=False)
        self.receiver.end()
        return {}

    def _on_sleep(self, message: Message) -> Message:
        self.receiver.sleep()
        return {}

    def _on_wake(self, message: Message) -> Message:
        self.receiver.wake()
        return {}

    def _on_census(self, message: Message) -> Message:
        def describe(tensor: torch.Tensor) -> tuple[int, str]:
            return tensor.data_ptr(), xxhash.xxh3_64_hexdigest(bits(tensor).cpu().contiguous().numpy().tobytes())

        return {"tensors": {name: describe(tensor) for name, tensor in self.receiver.live_tensors().items()}}

    def _on_usage(self, message: Message) -> Message:
        device = self.receiver.device
        usage = {
            "reserved_bytes": torch.cuda.memory_reserved(device) if device.type == "cuda" else 0,
            "device_bytes": torch.cuda.memory_allocated(device) if device.type == "cuda" else 0,
            "peak_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0,
            "rss_bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
            "open_files": len(os.listdir("/proc/self/fd")),
        }
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        return usage
