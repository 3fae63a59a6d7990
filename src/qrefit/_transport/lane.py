"""An engine rank's connection to one giver: a control socket, and the first mover that really attaches."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Sequence

import torch

from qrefit._transport import movers
from qrefit._transport.cargo import Cargo, Filling, Taking
from qrefit._transport.control import Control, describe
from qrefit._transport.giver import Giver, Refused, local_giver
from qrefit._transport.wire import Message

KINDS = ("local", "cuda", "shm", "nixl", "nccl", "gloo")
IN_MEMORY = KINDS[:3]


def _connect(address: Message, lease: float) -> Control:
    targets = [(socket.AF_UNIX, name) for name in address["near"]]
    targets += [(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, port)) for host, port in address["far"]]
    reasons = []
    for family, target in targets:
        connection = socket.socket(family)
        try:
            connection.settimeout(min(3, lease / 2))
            connection.connect(target)
            return Control(connection, lease)
        except OSError as error:
            connection.close()
            reasons.append(f"{'Unix socket' if family == socket.AF_UNIX else target}: {error}")
    raise OSError(f"the giver cannot be reached ({', '.join(reasons) or 'it does not listen'})")


class Lane:
    """Takes cargos from one giver, one at a time.

    `kind` is the mover that attached, and `skipped` says why those failed that applied to this pair and came before it.
    `local_host` is this end's address, if the giver is reached over TCP.
    """

    def __init__(self, address: Message, kinds: Sequence[str], device: torch.device, lease: float) -> None:
        if unknown := set(kinds) - set(KINDS):
            raise ValueError(f"{sorted(unknown)} are no kinds of lane. There are {KINDS}.")
        self.skipped: dict[str, str] = {}
        self.local_host: str | None = None
        self.is_open = True
        self._device, self._busy = movers.with_index(device), threading.Lock()
        self._giver: Giver | None = None
        self._control: Control | None = None
        self._mover: Taking | None = None
        self._theirs: Message = {}
        reasons: dict[str, str] = {}
        unreachable = None
        for kind in kinds:
            if kind == "local":
                self._giver = local_giver(address)
                reason = None if self._giver else "the giver is not in this process"
            else:
                unreachable = unreachable or self._greet(address, lease)
                reason = unreachable or self._attach(kind)
            if reason is None:
                self.kind = kind
                return
            reasons[kind] = reason
        self._release("no kind of lane attached")
        raise OSError("no kind of lane attached: " + "; ".join(f"{kind}: {why}" for kind, why in reasons.items()))

    def _greet(self, address: Message, lease: float) -> str | None:
        """Connects, unless a connection is open. Returns why that failed."""
        if self._control is None:
            try:
                self._control = control = _connect(address, lease)
                control.send({"secret": address["secret"]})
                self._theirs = control.receive()
            except Exception as error:
                return describe(error)
        return None

    def _attach(self, kind: str) -> str | None:
        """Returns why `kind` did not attach. After a failure the two ends may be out of step, so they disconnect."""
        control = self._control
        assert control is not None
        try:
            if reason := movers.obstacle(kind, movers.abilities(self._device), self._theirs, control.is_near):
                return reason
            control.send({"kind": kind})
            self._mover = movers.ENDS[kind][1](kind, control, self._device)
            probe = self._receive(None, None)
            if bytes(probe.data.tolist()).hex() != probe.note["probe"]:
                raise OSError("the probe arrived with other bytes than were sent")
        except Exception as error:
            self.skipped[kind] = describe(error)
            self._release(describe(error))
            return self.skipped[kind]
        self.local_host = None if control.is_near else control.host
        return None

    def take(
        self, request: Message, overdue: Callable[[float], bool], arriving: Callable[[Cargo], None] | None = None
    ) -> Cargo:
        """The giver's whole answer to `request`. Any failure but `Refused` closes the lane for good.

        Until the header comes, `overdue` is asked whether the seconds of silence are too many. `arriving` is given the
        cargo before its bytes are there, so that a giver can relay it. The second next take overwrites the data, so
        whatever reads it, on a GPU or in a relay, must have finished by then.
        """
        try:
            with self._busy:
                if not self.is_open:
                    raise OSError("the lane was closed")
                if self._giver is not None:
                    return self._take_local(self._giver, request, overdue, arriving)
                assert self._control is not None
                self._control.send({"request": request})
                return self._receive(overdue, arriving)
        except Refused:
            raise
        except BaseException as error:
            self.is_open = False
            if isinstance(error, OSError) or not isinstance(error, Exception):
                raise
            raise OSError(describe(error)) from error
        finally:
            if not self.is_open:
                self.close()

    def _take_local(
        self, giver: Giver, request: Message, overdue: Callable[[float], bool], arriving: Callable[[Cargo], None] | None
    ) -> Cargo:
        heard = time.monotonic()

        def waiting(is_alive: bool) -> None:
            nonlocal heard
            if not self.is_open or giver.closed:
                raise OSError("the lane was closed")
            if is_alive:
                heard = time.monotonic()
            if overdue(silence := time.monotonic() - heard):
                raise OSError(f"the answer is overdue, and the giver was last alive {silence:.1f} s ago")

        cargo = giver.fetch(request, "local", waiting)
        if arriving is not None:
            arriving(cargo)
        cargo.wait_for(len(cargo.data), lambda: waiting(True))  # The lane that fills it has deadlines.
        return cargo

    def _receive(self, overdue: Callable[[float], bool] | None, arriving: Callable[[Cargo], None] | None) -> Cargo:
        assert self._control is not None and self._mover is not None
        header, filling = self._control.receive(overdue), Filling()
        if "refused" in header:
            raise Refused(header["refused"])
        cargo = Cargo(header["note"], self._mover.place(header), filling=filling)
        try:
            if arriving is not None:
                arriving(cargo)
            self._mover.fill(cargo.data, filling)
        except BaseException as error:
            filling.fail(describe(error))
            if isinstance(error, Refused):  # From `arriving`, with the bytes still on their way.
                self.is_open = False
            raise
        return cargo

    def close(self) -> None:
        """Safe from any thread. A take that is under way raises, and then releases what it was using."""
        self.is_open = False
        if (control := self._control) is not None:
            control.interrupted = True
        if self._busy.acquire(blocking=False):
            try:
                self._release("the lane was closed")
            finally:
                self._busy.release()

    def _release(self, reason: str) -> None:
        control, mover = self._control, self._mover
        self._giver = self._control = self._mover = None
        if control is not None:
            with contextlib.closing(control):
                control.leave(reason)
                if mover is not None:
                    mover.close()
