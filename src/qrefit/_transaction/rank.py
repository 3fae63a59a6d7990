"""Carries out the coordinator's steps in one rank. A failure becomes a reply, and never leaves this module."""

import json
import logging
import os
import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash

from qrefit._errors import QrefitError, SyncError
from qrefit._plan.boxes import Parcel, Run, Share, read_runs
from qrefit._receiver import Receiver
from qrefit._receiver.census import bits
from qrefit._transaction import messages as m
from qrefit._transaction.inlet import Inlet
from qrefit._transaction.keeper import Keeper
from qrefit._transaction.pulses import Address, start_pulse
from qrefit._transport.broadcast import Member
from qrefit._transport.buffers import Opened
from qrefit._transport.giver import Cargo
from qrefit._transport.hosts import host_id, store_address
from qrefit._transport.lane import KINDS, Lane
from qrefit._transport.wire import Message

_log = logging.getLogger("qrefit")
# A trainer that died never closes its lanes, so the oldest make way. A link that lives opens new ones.
_MAX_OPENED = 2


class Rank:
    """One process of an engine, which carries out the coordinator's steps.

    `flush` drops the caches that depend on weights, and raises if it cannot.
    """

    def __init__(self, receiver: Receiver, flush: Callable[[], None]) -> None:
        self.receiver = receiver
        self._flush = flush
        self._id = uuid.uuid4().hex
        self._opened: dict[str, Inlet | Opened | Member] = {}  # By the token of their link.
        self._begin: m.Begin | None = None
        self._named: tuple[Share | None, str] = None, ""
        # By source and round, the runs that came last, as told and as checked. As a rule the next sync's are the same.
        self._runs: dict[tuple[int, int], tuple[object, list[Run]]] = {}
        self._depot: Lane | None = None
        self._pulse: Address | None = None
        self._keeper = Keeper(receiver, self._id)

    def learn_ahead(self) -> None:
        """Call once the engine has started, on all ranks. It saves the first sync the rehearsal of each layer."""
        try:
            with torch.inference_mode(False):
                self.receiver.learn()
        except Exception as error:  # The engine can still serve, and the trainer is the one to be told.
            _log.warning("qrefit could not rehearse a sync, and will try again at the first: %s", error)
        self.receiver.release()  # After a failure too, now that its traceback is gone.

    def handle(self, message: Message) -> Message:
        started = time.perf_counter()
        try:
            with torch.inference_mode(False):
                reply = self.take_step(m.read(message, m.STEPS)) or {}
        except (QrefitError, OSError) as error:
            if error.__cause__ is not None:
                _log.info("The cause of: %s", error, exc_info=error.__cause__)
            return {"error": str(error)}
        except Exception as error:
            _log.info("The step %s failed.", message.get("op"), exc_info=True)
            return {"error": f"The engine failed at `{message.get('op')}`: {type(error).__name__}: {error}"}
        return {"seconds": time.perf_counter() - started} | reply

    def take_step(self, step: m.Typed) -> Message | None:
        """An engine that has steps of its own overrides this."""
        receiver = self.receiver
        match step:
            case m.Begin():
                return self._on_begin(step)
            case m.Shares():
                return {"share": self._share_name(), "needs": list(receiver.share().items())}
            case m.Open():
                return self._on_open(step)
            case m.Arrive():
                return {"arrived": self._inlet(step.token).has(step)}
            case m.Rebuild():
                return self._inlet(step.token).rebuild(step, self._rebuild, receiver.lacks_some)
            case m.Stage():
                return self._inlet(step.token).stage(step, self._keeper.stage)
            case m.OnImage():
                return self._keeper.handle(step)
            case m.Vote():
                differing = receiver.vote(staged=step.staged)
                if not step.verify:
                    self._flush()
                return {"differing": differing, "notices": receiver.notices.take()}
            case m.RollBack():
                return {"whole": receiver.roll_back(self._keeper.parcels() if step.from_image else None)}
            case m.End():
                self._on_end()
            case m.Detach():
                self._detach(step.token)
                receiver.release()
            case m.Sleep():
                receiver.release()
                if step.wipes:
                    receiver.sleep()
            case m.Wake():
                receiver.wake()
            case m.Hello():
                return self._on_hello()
            case m.Describe():
                return {"manifest": receiver.manifest.to_dict(), "recipe": receiver.manifest.served_recipe._to_dict()}
            case m.Pulse():
                self._pulse = self._pulse or start_pulse(self._id)
                return {"address": self._pulse}
            case m.Census():
                return {"tensors": {name: _describe(tensor) for name, tensor in receiver.live_tensors().items()}}
            case m.Usage():
                return _usage(receiver.device)
            case _:
                self._on_pushed(step)
        return None

    def _on_hello(self) -> Message:
        manifest = self.receiver.manifest
        # The most that one bucket can need: all of the model, with each member aligned as a run of its own.
        limit = sum(entry.nbytes(1) * entry.count for entry in manifest.entries)
        place = {"id": self._id, "device": self.receiver.device.type, "host": host_id(), "pid": os.getpid()}
        place["hostname"] = socket.gethostname()
        scales = {"keeps_scales": True, "calibrated": self.receiver.is_calibrated()}
        digests = {"digest": manifest.digest, "draft": manifest.draft_digest}
        return {"max_payload": limit, "store": store_address(), **digests, **scales, **place}

    def _share_name(self) -> str:
        """Ranks that need the same give the same name."""
        if (share := self.receiver.share()) is not self._named[0]:
            self._named = share, xxhash.xxh3_128_hexdigest(json.dumps(sorted(share.items())).encode())
        return self._named[1]

    def _on_begin(self, step: m.Begin) -> Message:
        self._begin = step
        place = self.receiver.begin(rollback=step.rollback, verify=step.verify)
        opened = self._opened.get(step.token)
        attached = opened is not None
        if isinstance(opened, Inlet):
            attached = opened.is_open and opened.share == self._share_name()
        layers = xxhash.xxh3_64_hexdigest(" ".join(sorted(self.receiver.own_layers())).encode())
        return {"rollback": place, "attached": attached, "dropped": self.receiver.dropped(), "layers": layers}

    def _keep(self, token: str, make: Callable[[], Inlet | Opened | Member]) -> None:
        self._detach(token)
        self._opened[token] = make()
        while len(self._opened) > _MAX_OPENED:
            self._detach(next(iter(self._opened)))

    def _detach(self, token: str) -> None:
        if opened := self._opened.pop(token, None):
            self.receiver.let_go()
            opened.close()

    def _inlet(self, token: str) -> Inlet:
        if not isinstance(inlet := self._opened.get(token), Inlet):
            raise SyncError("The engine does not have this link's lanes open.")
        return inlet

    def _on_open(self, step: m.Open) -> Message:
        assert self._begin is not None
        begin, share = self._begin, self._share_name()
        if step.fresh:
            device, decode = self.receiver.device, self._keeper.decode
            self._keep(begin.token, lambda: Inlet(share, self._id, device, begin.lease, decode))
        addresses = {source: each["address"] for source, each in enumerate(step.sources) if share in each["shares"]}
        return self._inlet(begin.token).open(addresses, step.kinds, relay=step.relay)

    def _rebuild(self, number: int, cargos: dict[int, Cargo]) -> int:
        parcels = []
        for source, cargo in cargos.items():
            told = cargo.note.get("runs"), len(cargo.data)
            if self._runs.get((source, number), (None,))[0] != told:
                self._runs[source, number] = told, read_runs(self.receiver.manifest.entries, *told)
            parcels.append(Parcel(self._runs[source, number][1], cargo.data))
        return self.receiver.receive(parcels)

    def _on_end(self) -> None:
        for opened in self._opened.values():
            if isinstance(opened, Inlet):
                opened.end()
        self._keeper.settle()
        self.receiver.end()

    def _on_pushed(self, step: m.Typed) -> None:
        """The steps for a trainer of the first release."""
        device = self.receiver.device
        match step:
            case m.Attach():
                self._keep(step.token, lambda: Opened(step.to_dict(), device))
            case m.Join(first=first, ids=list(ids)):
                self._keep(step.token, lambda: Member(step.to_dict(), first + ids.index(self._id), device))
            case m.Receive():
                if not isinstance(member := self._opened.get(step.token), Member):
                    raise SyncError("The engine is not in this link's broadcast group.")
                member.receive(step.nbytes)
            case m.OpenDepot():
                if self._depot is None or not self._depot.is_open:
                    self._depot = Lane(step.address, KINDS, device, m.LEASE_SECONDS)
            case m.Bucket():
                data = self._pushed_bytes(step, step.nbytes)
                self.receiver.receive([Parcel(read_runs(self.receiver.manifest.entries, step.runs, len(data)), data)])
            case m.Chunk():
                self._keeper.write(step, self._pushed_bytes(step, step.nbytes if step.base is None else None))
            case _:
                raise SyncError(f"This engine's ranks have no step `{step.op}`.")

    def _pushed_bytes(self, step: m.Pushed | m.LoraPart, size: int | None) -> torch.Tensor:
        if step.upload is not None and self._depot is not None:
            found = self._depot.take(step.upload, lambda silent: silent > m.LEASE_SECONDS).data
        elif isinstance(step, m.Pushed) and isinstance(opened := self._opened.get(step.token), Opened | Member):
            found = opened.tensors[step.buffer]
        else:
            raise SyncError("The engine does not have this link's buffers open.")
        if len(found) < (size or 0):
            raise SyncError("A bucket is shorter than its message says.")
        return found[:size]


def _describe(tensor: torch.Tensor) -> tuple[int, str]:
    return tensor.data_ptr(), xxhash.xxh3_64_hexdigest(bits(tensor).cpu().contiguous().numpy().tobytes())


def _usage(device: torch.device) -> Message:
    on_gpu = device.type == "cuda"
    usage = {
        "reserved_bytes": torch.cuda.memory_reserved(device) if on_gpu else 0,
        "device_bytes": torch.cuda.memory_allocated(device) if on_gpu else 0,
        "peak_bytes": torch.cuda.max_memory_allocated(device) if on_gpu else 0,
        "rss_bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        "open_files": len(os.listdir("/proc/self/fd")),
    }
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    return usage
