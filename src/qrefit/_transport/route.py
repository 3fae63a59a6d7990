"""An engine's HTTP route, on Starlette. It checks the key and the size before it reads a body."""

import asyncio
import ipaddress
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from qrefit._errors import SyncError
from qrefit._transport.threads import in_background
from qrefit._transport.wire import HEADER_BYTES, VERSION, Message, frame_size, unframe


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


async def _read(request: Any, max_payload: int) -> bytearray:
    body, size = bytearray(), None
    async for chunk in request.stream():
        body += chunk
        if size is None and len(body) >= HEADER_BYTES:
            size = frame_size(body[:HEADER_BYTES], max_payload)
        if size is not None and len(body) > size:
            break
    return body


async def respond(request: Any, coordinator: Any, keys: Sequence[str], *, open_to_all: bool = False) -> Any:
    """The response to one frame. Without `keys`, only this host may call, unless the route is `open_to_all`."""
    from starlette.requests import ClientDisconnect
    from starlette.responses import JSONResponse

    def answer(body: bytearray) -> Message:
        return coordinator.handle(*unframe(body, coordinator.max_payload))

    if not _is_allowed(request, keys, open_to_all):
        return JSONResponse({"error": "Forbidden"}, 403)
    try:
        body = await _read(request, coordinator.max_payload)
        # Not on the loop's few threads, where a heartbeat could queue behind messages that wait for a drain.
        return JSONResponse(await asyncio.wrap_future(in_background("qrefit-route", lambda: answer(body))))
    except (SyncError, ClientDisconnect) as error:
        return JSONResponse({"qrefit": VERSION, "error": str(error)}, 400, {"Connection": "close"})
