"""Carries out the coordinator's steps in one rank. A failure becomes a reply, and never leaves this module."""

import logging
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash

from qrefit._errors import QrefitError, SyncError
from qrefit._receiver import Receiver
from qrefit._receiver.storage import bits
from qrefit._transport.buffers import Opened, host_id
from qrefit._transport.wire import Message, Payload

_log = logging.getLogger("qrefit")
# A trainer that died never closes its buffers, so the oldest make way. A link that lives offers new ones.
_MAX_OPENED = 2


class Rank:
    """`flush` drops the caches that depend on weights, and raises if it cannot."""

    def __init__(self, receiver: Receiver, flush: Callable[[], None]) -> None:
        self.receiver = receiver
        self._flush = flush
        self._opened: dict[str, Opened] = {}

    def handle(self, message: Message, payload: Payload | torch.Tensor = b"") -> Message:
        started = time.perf_counter()
        try:
            step = getattr(self, f"_on_{message['op']}")
            reply: Message = step(message, payload) if message["op"] == "bucket" else step(message)
        except QrefitError as error:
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
        return {"digest": manifest.digest, "max_payload": limit, "device": self.receiver.device.type, "host": host_id()}

    def _on_manifest(self, message: Message) -> Message:
        return {"manifest": self.receiver.manifest.to_dict()}

    def _on_attach(self, message: Message) -> Message:
        self._on_detach(message)
        try:
            self._opened[message["token"]] = Opened(message, self.receiver.device)
        except (OSError, ValueError) as error:
            raise SyncError(str(error)) from error
        while len(self._opened) > _MAX_OPENED:
            self._opened.pop(next(iter(self._opened))).close()
        return {}

    def _on_detach(self, message: Message) -> Message:
        if opened := self._opened.pop(message["token"], None):
            opened.close()
        return {}

    def _on_begin(self, message: Message) -> Message:
        place = self.receiver.begin(rollback=message["rollback"], verify=message["verify"])
        return {"rollback": place, "attached": message["token"] in self._opened}

    def _on_bucket(self, message: Message, payload: Payload | torch.Tensor) -> Message:
        if isinstance(payload, torch.Tensor):
            bucket = payload
        elif len(payload):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That the bytes are read-only. They are only read.
                bucket = torch.frombuffer(payload, dtype=torch.uint8)
        elif message["token"] in self._opened:
            bucket = self._opened[message["token"]].tensors[message["buffer"]][: message["nbytes"]]
        else:
            raise SyncError("The engine does not have this link's buffers open.")
        self.receiver.receive(message["runs"], bucket)
        return {}

    def _on_vote(self, message: Message) -> Message:
        differing = self.receiver.vote()
        if not message["verify"]:
            self._flush()
        return {"differing": differing, "notices": self.receiver.notices.take()}

    def _on_roll_back(self, message: Message) -> Message:
        return {"whole": self.receiver.roll_back()}

    def _on_end(self, message: Message) -> Message:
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
