"""The control socket of a lane: one JSON object a line, with a descriptor beside it if the socket is a Unix one."""

import collections
import contextlib
import json
import os
import select
import socket
import time
from collections.abc import Callable

from qrefit._transport.wire import MAX_MESSAGE_BYTES, Message

# How often a wait looks for a reason to give up. What is waited for ends it at once.
TICK = 0.05


def address_towards(host: str) -> str:
    """This host's address on the route to another. Connecting a datagram socket sends nothing."""
    family, _, _, _, peer = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return str(probe.getsockname()[0])


def listen_on(host: str) -> socket.socket:
    """A TCP listener on a free port of this address alone."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


def describe(error: BaseException) -> str:
    """An error's text, for the other end or for an `OSError` that stands in for it."""
    return str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"


class Control:
    """One end of a control socket. A message with `error` is an end's last, and is raised at the other."""

    def __init__(self, connection: socket.socket, lease: float) -> None:
        self.socket, self.lease, self.limit = connection, lease, MAX_MESSAGE_BYTES
        self.is_near = connection.family == socket.AF_UNIX
        self.host: str = "127.0.0.1" if self.is_near else connection.getsockname()[0]
        self.descriptors: list[int] = []
        self.interrupted = False
        self._messages: collections.deque[Message] = collections.deque()
        self._line, self._spoke = bytearray(), time.monotonic()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        connection.settimeout(lease)
        if not self.is_near:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # A host that dies says nothing.

    def send(self, message: Message, descriptor: int | None = None) -> None:
        line = json.dumps(message, separators=(",", ":")).encode() + b"\n"
        if descriptor is not None:
            line = line[socket.send_fds(self.socket, [line[:1]], [descriptor]) :]
        try:
            self.socket.sendall(line, socket.MSG_NOSIGNAL)
        except ConnectionError:
            self.check()  # The other end may have said why it left.
            raise
        self._spoke = time.monotonic()

    def keep_alive(self) -> None:
        if time.monotonic() - self._spoke >= self.lease / 4:
            self.send({"alive": True})

    def check(self, seconds: float | None = 0) -> None:
        """Reads what comes within `seconds`, and raises if either end has given up."""
        if self.interrupted:
            raise OSError("the lane was closed")
        if not self._poll.poll(None if seconds is None else 1000 * seconds):
            return
        data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, int(self.is_near))
        self.descriptors += descriptors
        if not data:
            raise OSError("the other end has disconnected")
        for piece in data.splitlines(keepends=True):
            self._line += piece
            if len(self._line) > self.limit:
                raise OSError(f"a control message is longer than {self.limit} bytes")
            if piece.endswith(b"\n"):
                message, self._line = json.loads(self._line), bytearray()
                if "error" in message:
                    raise OSError(str(message["error"]))
                self._messages.append(message)

    def poll(self, seconds: float | None) -> Message | None:
        """The next message, if it is whole after one wait of at most `seconds`."""
        if not self._messages:
            self.check(seconds)
        return self._messages.popleft() if self._messages else None

    def receive(self, overdue: Callable[[float], bool] | None = None) -> Message:
        """The next message that is no keep-alive. `overdue`, or else the lease, judges the seconds of silence."""
        heard = time.monotonic()
        while (message := self.poll(TICK)) is None or "alive" in message:
            if message is not None:
                heard = time.monotonic()
            silence = time.monotonic() - heard
            if overdue(silence) if overdue else silence > self.lease:
                raise OSError(f"the answer is overdue, and the other end was last heard {silence:.1f} s ago")
        return message

    def leave(self, reason: str) -> None:
        """Tells the other end why this one gives up, if that takes no waiting."""
        with contextlib.suppress(OSError):
            self.socket.setblocking(False)
            self.socket.send(json.dumps({"error": reason}).encode() + b"\n", socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())
