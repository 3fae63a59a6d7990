"""The end of lanes that has the bytes. It sends nothing that a lane has not asked for.

A connection goes through these steps, on a thread of its own:

1. The lane sends the secret, and the giver answers with its abilities.
2. The lane names a mover. Both ends make theirs, and a probe crosses it. A lane that tries another connects anew.
3. For each request the giver sends keep-alives, and then a refusal, or a header and the bytes.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from pathlib import Path

import torch

from qrefit._transport import movers
from qrefit._transport.cargo import Cargo, Giving
from qrefit._transport.control import TICK, Control, address_towards, describe, listen_on
from qrefit._transport.lending import Lender
from qrefit._transport.wire import MAX_MESSAGE_BYTES, Message

__all__ = ["Cargo", "Giver", "Refused", "Shelf", "address_towards", "local_giver"]

_GREETING_BYTES = 1024
_PROBE_BYTES = 64
_CLOSE_SECONDS = 1
_REMEMBERED_ATTEMPTS = 64
# Makes the cargo for a request. The second argument is the kind of memory that the lane can borrow.
Maker = Callable[[Message, str | None], Cargo]
_GIVERS: "weakref.WeakValueDictionary[tuple[int, str], Giver]" = weakref.WeakValueDictionary()


class Refused(OSError):
    """A shelf's answer to a request that it will not serve. The lane stays usable."""


class Shelf:
    """Where a giver's parcels wait for their lanes. A request names its `attempt`, and gets nothing once that ends.

    Within an attempt, a parcel is known by the request's values of `fields`. An `alive` shelf tells those who wait so.
    """

    def __init__(self, fields: Sequence[str], *, alive: bool) -> None:
        self._fields, self._alive = ("attempt", *fields), alive
        self._makers: dict[tuple[Hashable, ...], Maker] = {}
        self._asked: dict[tuple[Hashable, ...], set[Hashable]] = {}  # With the `rank` that each request named.
        self._ended: deque[str] = deque(maxlen=_REMEMBERED_ATTEMPTS)
        self._changed = threading.Condition()

    def _key(self, request: Message) -> tuple[Hashable, ...]:
        return tuple(request.get(field) for field in self._fields)

    def put(self, request: Message, make: Maker) -> None:
        with self._changed:
            if request["attempt"] not in self._ended:
                self._makers[self._key(request)] = make
                self._changed.notify_all()

    def remove(self, request: Message) -> None:
        """For a parcel whose memory is about to be used again. Whoever asks for it is refused."""
        self.put(request, _gone)

    def end(self, attempt: str) -> None:
        with self._changed:
            if attempt not in self._ended:
                self._ended.append(attempt)
            self._makers = {key: make for key, make in self._makers.items() if key[0] != attempt}
            self._asked = {key: ranks for key, ranks in self._asked.items() if key[0] != attempt}
            self._changed.notify_all()

    def await_request(self, request: Message, timeout: float) -> bool:
        """Whether a lane has asked for this, or its attempt has ended, within `timeout`."""
        key = self._key(request)
        with self._changed:
            return self._changed.wait_for(lambda: key in self._asked or key[0] in self._ended, timeout)

    def await_ranks(self, request: Message, ranks: Collection[str], replies: Sequence[Future[None]]) -> bool:
        """Whether all these ranks have asked for this. It waits until they have, or all of `replies` are done."""
        key = self._key(request)
        for reply in replies:
            reply.add_done_callback(self._wake)
        with self._changed:
            while not (asked := self._asked.get(key, set()).issuperset(ranks)) and not all(map(Future.done, replies)):
                self._changed.wait(TICK)
        return asked

    def _wake(self, reply: Future[None]) -> None:
        with self._changed:
            self._changed.notify_all()

    def get(self, request: Message, lends: str | None, timeout: float) -> Cargo | None:
        """The cargo, or None if it is not there within `timeout`. Each lane asks from a thread of its own.

        GPU work that writes the cargo must be finished, or if that has no `memory`, queued on this thread's stream.
        """
        key = self._key(request)
        with self._changed:
            if (rank := request.get("rank")) not in self._asked.get(key, ()) and key[0] not in self._ended:
                self._asked.setdefault(key, set()).add(rank)
                self._changed.notify_all()
            self._changed.wait_for(lambda: key in self._makers or key[0] in self._ended, timeout)
            if key[0] in self._ended:
                raise Refused("the attempt has ended")
            make = self._makers.get(key)
        return None if make is None else make(request, lends)

    def is_alive(self) -> bool:
        return self._alive


def _gone(request: Message, lends: str | None) -> Cargo:
    raise Refused("that round is no longer held")


def local_giver(address: Message) -> "Giver | None":
    """The giver at `address`, if it is in this process. A forked child has only a copy of its parent's."""
    return _GIVERS.get((os.getpid(), address["secret"]))


class Giver:
    """Serves a shelf to the lanes that know its address."""

    def __init__(self, shelf: Shelf, lease: float, device: torch.device) -> None:
        self._shelf, self._lease, self._device = shelf, lease, movers.with_index(device)
        self._secret, self._lock, self.closed = secrets.token_hex(16), threading.Lock(), False
        self._listeners: dict[str, socket.socket] = {}  # By Unix address, or by host.
        self._name = f"qrefit-{secrets.token_hex(16)}"
        self._path = f"/dev/shm/{self._name}"
        self._connections: dict[Control, str | None] = {}  # With their kinds, once they are known.
        self._threads: weakref.WeakKeyDictionary[threading.Thread, Control | None] = weakref.WeakKeyDictionary()
        _GIVERS[os.getpid(), self._secret] = self

    @property
    def address(self) -> Message:
        """All that a lane needs, the secret included."""
        with self._lock:
            near = [name for name, each in self._listeners.items() if each.family == socket.AF_UNIX]
            far = [list(each.getsockname()[:2]) for name, each in self._listeners.items() if name not in near]
        return {"secret": self._secret, "near": near, "far": far}

    def listen_near(self) -> None:
        """Listens on an abstract Unix socket, and on a path for containers that share /dev/shm but no network."""
        self._listen(f"\0{self._name}", _listen_unix)
        with contextlib.suppress(OSError):
            self._listen(self._path, _listen_unix)
            os.chmod(self._path, 0o666)  # Containers differ in their users. It is the secret that admits a lane.

    def listen_far(self, host: str) -> None:
        """Listens on a TCP port of this local address alone."""
        self._listen(host, listen_on)

    def withdraw(self) -> None:
        """Removes the path, so that nothing stays behind if this process is killed. Open lanes go on."""
        with self._lock:
            if listener := self._listeners.pop(self._path, None):
                Path(self._path).unlink(missing_ok=True)
                _shut(listener, socket.SHUT_RDWR)

    def close(self) -> None:
        """Fails every lane. The thread of a `cuda` lane stays, with what it has lent, until that lane lets go."""
        _GIVERS.pop((os.getpid(), self._secret), None)
        self.withdraw()
        with self._lock:
            self.closed = True
            while self._listeners:
                _shut(self._listeners.popitem()[1], socket.SHUT_RDWR)
            for control, kind in self._connections.items():
                _shut(control.socket, socket.SHUT_WR if kind == "cuda" else socket.SHUT_RDWR)
            ending = [each for each, its in self._threads.items() if not its or self._connections.get(its) != "cuda"]
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in set(ending) - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))

    def fetch(self, request: Message, lends: str | None, waiting: Callable[[bool], None]) -> Cargo:
        """Asks the shelf until it has the cargo. In between, `waiting` learns whether it is alive, and may raise."""
        while not self.closed:
            if (cargo := self._shelf.get(request, lends, min(TICK, self._lease / 8))) is not None:
                if cargo.data.dtype != torch.uint8 or cargo.data.ndim != 1 or not cargo.data.is_contiguous():
                    raise OSError("a cargo's data must be flat, contiguous uint8")
                # A bucket's bytes are there. Its stream may by now hold the kernels of the next.
                if cargo.data.is_cuda and cargo.filling is None and cargo.memory is None:
                    torch.cuda.current_stream(cargo.data.device).synchronize()
                return cargo
            waiting(self._shelf.is_alive())
            time.sleep(0.001)  # A shelf may answer without waiting.
        raise OSError("the giver was closed")

    def _listen(self, name: str, listen: Callable[[str], socket.socket]) -> None:
        with self._lock:
            if self.closed:
                raise OSError("the giver was closed")
            if name not in self._listeners:
                self._listeners[name] = listener = listen(name)
                self._start(lambda: self._accept(name, listener), None)

    def _start(self, work: Callable[[], None], control: Control | None) -> None:
        thread = threading.Thread(target=work, name="qrefit-giver", daemon=True)
        self._threads[thread] = control
        thread.start()

    def _accept(self, name: str, listener: socket.socket) -> None:
        with listener:
            while self._listeners.get(name) is listener:
                try:
                    self._admit(Control(listener.accept()[0], self._lease))
                except OSError:  # The listener was shut, or the process has no descriptor to spare for now.
                    time.sleep(0.01)

    def _admit(self, control: Control) -> None:
        with self._lock:
            if self.closed:
                control.close()
                return
            self._connections[control] = None
            self._start(lambda: self._serve(control), control)

    def _serve(self, control: Control) -> None:
        mover = None
        try:
            kind = self._greet(control)
            mover = movers.ENDS[kind][0](kind, control, self._device)
            probe = secrets.token_bytes(_PROBE_BYTES)
            _give(mover, Cargo({"probe": probe.hex()}, torch.tensor(list(probe), dtype=torch.uint8)))
            while True:
                if (message := control.poll(None)) is not None:
                    self._answer(message, control, kind, mover)
        except Exception as error:
            control.leave(describe(error))
        finally:
            if mover is not None:
                mover.close()
            with self._lock:
                del self._connections[control]
                control.close()

    def _greet(self, control: Control) -> str:
        control.limit, deadline = _GREETING_BYTES, time.monotonic() + self._lease
        secret = str(control.receive(lambda _: time.monotonic() > deadline).get("secret"))
        if not secrets.compare_digest(secret.encode(), self._secret.encode()):
            raise OSError("the secret is wrong")
        control.limit = MAX_MESSAGE_BYTES
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        control.send(movers.abilities(self._device))
        kind: str = control.receive()["kind"]
        with self._lock:
            self._connections[control] = kind
        return kind

    def _answer(self, message: Message, control: Control, kind: str, mover: Giving) -> None:
        def waiting(is_alive: bool) -> None:
            control.check()
            if is_alive:
                control.keep_alive()

        if isinstance(mover, Lender) and "dropped" in message:
            mover.forget(message["dropped"])
            return
        try:
            cargo = self.fetch(message["request"], kind if isinstance(mover, Lender) else None, waiting)
        except Refused as refusal:
            control.send({"refused": str(refusal)})
        else:
            _give(mover, cargo)


def _give(mover: Giving, cargo: Cargo) -> None:
    mover.give({"note": cargo.note, "size": len(cargo.data)}, cargo)


def _listen_unix(name: str) -> socket.socket:
    return socket.create_server(name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def _shut(connection: socket.socket, how: int) -> None:
    """Wakes the thread that waits on a socket, which closing it would not. That thread then closes it."""
    with contextlib.suppress(OSError):
        connection.shutdown(how)
