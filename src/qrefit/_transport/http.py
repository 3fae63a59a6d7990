"""An engine behind a URL."""

import http.client
import json
import select
import socket
import threading
from contextlib import nullcontext, suppress
from typing import Any
from urllib.parse import urlsplit

from qrefit._errors import QrefitError
from qrefit._transport.wire import Message, Payload, frame

ROUTE = "/qrefit"
_CONNECT_SECONDS = 10
_MAX_REPLY_BYTES = 256 << 20
# A reply may wait for long requests to finish, so it has no time limit. A link calls `sever` on a silent engine.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def _parsed(body: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(body)
    return None


class HttpEndpoint:
    """An engine behind a URL.

    Keeps its connections open. Proxy settings are not used: weights go straight to the engine.
    """

    def __init__(self, url: str, api_key: str | None, lease: float) -> None:
        self._connect_seconds = min(_CONNECT_SECONDS, lease / 2)  # `sever` cannot end a wait for a connection.
        try:
            parts = urlsplit(url.strip())
            valid, self._port = parts.scheme in ("http", "https") and not parts.username, parts.port
        except ValueError:
            valid = False
        if not valid or not parts.hostname:
            raise QrefitError("An engine's URL looks like http://127.0.0.1:30000. A key goes in `api_key`.")
        self.name = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self._host, self._prefix = parts.hostname, parts.path.rstrip("/")
        self._type = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._headers = {"Content-Type": "application/octet-stream"}
        if api_key is not None:
            if not (api_key.isascii() and api_key.isprintable()):
                raise QrefitError("`api_key` holds a line break or another character that a header cannot carry.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._idle: list[http.client.HTTPConnection] = []
        self._busy: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._sending = threading.Lock()  # Payloads that shared the network would both arrive late.

    def _connection(self) -> http.client.HTTPConnection:
        with self._lock:
            while self._idle:
                connection, poll = self._idle.pop(), select.poll()
                poll.register(connection.sock, select.POLLIN)
                if not poll.poll(0):  # An idle connection is readable only once the server has closed it.
                    return connection
                connection.close()
        connection = self._type(self._host, self._port, timeout=self._connect_seconds)
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                connection.sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        return connection

    def call(self, message: Message, payload: Payload = b"", timeout: float | None = None) -> Message:
        return self._reply(*self._request("POST", ROUTE, frame(message, payload), payload, timeout))

    def get(self, path: str, timeout: float) -> Any:
        """The JSON document at another of the server's routes, or None if it has none there."""
        status, body = self._request("GET", path, b"", b"", timeout)
        if status not in (200, 404, 405):
            raise OSError("it refused the key" if status in (401, 403) else f"it answered with status {status}")
        return _parsed(body) if status == 200 else None

    def _request(
        self, method: str, path: str, head: bytes, payload: Payload, timeout: float | None
    ) -> tuple[int, bytes]:
        connection = self._connection()
        headers = self._headers | {"Content-Length": str(len(head) + len(payload))}
        stream = connection.sock
        try:
            stream.settimeout(timeout)
            self._busy.add(stream)
            with self._sending if len(payload) else nullcontext():
                connection.request(method, self._prefix + path, [head, payload] if len(payload) else head, headers)
            response = connection.getresponse()
            body = response.read(_MAX_REPLY_BYTES)
        except BaseException as error:
            connection.close()
            if isinstance(error, http.client.HTTPException):
                raise OSError(f"the reply broke off: {error!r}") from error
            raise
        finally:
            self._busy.discard(stream)
        if connection.sock is not None:
            with self._lock:
                self._idle.append(connection)
        return response.status, body

    def _reply(self, status: int, body: bytes) -> Message:
        if status in (401, 403):
            return {"error": f"{self.name} refused the key. Pass the server's admin key as `api_key`."}
        if status in (502, 503, 504):
            raise OSError(f"it answered with status {status}")
        reply = _parsed(body)
        if not isinstance(reply, dict) or "qrefit" not in reply:
            return {
                "foreign": True,
                "error": f"{self.name} does not answer as a qrefit engine (status {status}). Start it with "
                "`qrefit serve` or `launch_args`, with qrefit installed in its environment.",
            }
        return reply

    def sever(self) -> None:
        """Makes the calls that other threads are waiting in fail."""
        for stream in self._busy.copy():
            with suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()
