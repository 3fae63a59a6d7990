"""An engine's HTTP route, on Starlette. It checks the key and the size before it reads a body."""

import asyncio
import ipaddress
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from qrefit._errors import SyncError
from qrefit._transport.depot import Depot
from qrefit._transport.threads import Spares
from qrefit._transport.wire import HEADER_BYTES, VERSION, Message, Payload, frame_size, unframe

_THREADS = Spares("qrefit-route")


def _is_loopback(request: Any) -> bool:
    with suppress(AttributeError, ValueError):
        return ipaddress.ip_address(request.client.host).is_loopback
    return False


def _is_allowed(request: Any, keys: Sequence[str], open_to_all: bool) -> bool:
    if "origin" in request.headers:  # Engines let any web page call them, and a browser can reach loopback.
        return False
    if keys:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and any(secrets.compare_digest(given.encode(), key.encode()) for key in keys)
    return open_to_all or _is_loopback(request)


class _Frame:
    """A request's body, read straight into the memory in which it is used. `close` gives that back."""

    def __init__(self, depot: Depot, max_payload: int) -> None:
        self._depot, self._max_payload = depot, max_payload
        self._head = b""
        self._room: memoryview | None = None
        self._length = 0

    def add(self, chunk: bytes) -> None:
        if self._room is None:
            chunk = self._head = self._head + chunk
            if len(chunk) < HEADER_BYTES:
                return
            size = frame_size(chunk[:HEADER_BYTES], self._max_payload)
            self._room = self._depot.lend(size)
        if self._length + len(chunk) > len(self._room):
            raise SyncError("A message is not as long as its header says.")
        self._room[self._length : self._length + len(chunk)] = chunk
        self._length += len(chunk)

    def body(self) -> Payload:
        return self._head if self._room is None else self._room[: self._length]

    def close(self) -> None:
        if self._room is not None:
            self._depot.take_back(self._room)


async def respond(request: Any, coordinator: Any, keys: Sequence[str], *, open_to_all: bool = False) -> Any:
    """The response to one frame. Without `keys`, only this host may call, unless the route is `open_to_all`."""
    from starlette.requests import ClientDisconnect
    from starlette.responses import JSONResponse

    if not _is_allowed(request, keys, open_to_all):
        return JSONResponse({"error": "Forbidden"}, 403)
    frame = _Frame(coordinator.uploads.depot, coordinator.max_payload)

    def answer() -> Message:
        with closing(frame):  # Here, since this thread goes on if the request is cancelled.
            return coordinator.handle(*unframe(frame.body(), coordinator.max_payload))

    try:
        with ExitStack() as unless_read:
            unless_read.callback(frame.close)
            async for chunk in request.stream():
                frame.add(chunk)
            unless_read.pop_all()
        # Not on the loop's few threads, where a heartbeat could queue behind messages that wait for a drain.
        return JSONResponse(await asyncio.wrap_future(_THREADS.submit(answer)))
    except (SyncError, ClientDisconnect) as error:
        return JSONResponse({"qrefit": VERSION, "error": str(error)}, 400, {"Connection": "close"})
