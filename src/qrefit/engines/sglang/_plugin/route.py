"""The HTTP route. It checks the key and the size before it reads a body."""

import asyncio
import ipaddress
import secrets
from contextlib import suppress
from typing import Any

from qrefit._errors import SyncError
from qrefit._transport.http import ROUTE
from qrefit._transport.wire import HEADER_BYTES, VERSION, Message, frame_size, unframe
from qrefit.engines.sglang._plugin import internals
from qrefit.engines.sglang._plugin.front import Front


def _is_loopback(request: Any) -> bool:
    with suppress(AttributeError, ValueError):
        return ipaddress.ip_address(request.client.host).is_loopback
    return False


def _is_allowed(request: Any, key: str | None) -> bool:
    if "origin" in request.headers:  # SGLang lets any web page call it, and a browser can reach loopback.
        return False
    if key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), key.encode())
    # Without a key, 0.5.12's own update routes are open to all, and 1.0.1's to none.
    return internals.is_old() or _is_loopback(request)


async def _read(request: Any, max_payload: int) -> bytearray:
    body, size = bytearray(), None
    async for chunk in request.stream():
        body += chunk
        if size is None and len(body) >= HEADER_BYTES:
            size = frame_size(body[:HEADER_BYTES], max_payload)
        if size is not None and len(body) > size:
            break
    return body


def add_route(server: Any, front: Front, server_args: Any) -> None:
    from starlette.requests import ClientDisconnect
    from starlette.responses import JSONResponse

    coordinator, key = front.coordinator, server_args.admin_api_key or server_args.api_key

    def answer(body: bytearray) -> Message:
        return coordinator.handle(*unframe(body, coordinator.max_payload))

    async def refit(request: Any) -> Any:
        if not _is_allowed(request, key):
            return JSONResponse({"error": "Forbidden"}, 403)
        front.loop = asyncio.get_running_loop()
        try:
            body = await _read(request, coordinator.max_payload)
            return JSONResponse(await front.loop.run_in_executor(None, answer, body))
        except (SyncError, ClientDisconnect) as error:
            return JSONResponse({"qrefit": VERSION, "error": str(error)}, 400, {"Connection": "close"})

    internals.add_admin_route(server, ROUTE, refit)
