"""Adds qrefit's HTTP routes to SGLang's server."""

import asyncio
from typing import Any

from qrefit._transport.http import ROUTE
from qrefit._transport.route import respond
from qrefit.engines.sglang._plugin import internals
from qrefit.engines.sglang._plugin.front import Front

# SGLang asks for no key under /health. That route itself passes in a blocked engine: launchers wait for it before the
# first sync, and a router lists no worker until it does.
_READY = "/health_weights"
_GENERATING = ("/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")


class _Readiness:
    """Answers 503 while the engine has no weights to serve. A router then tries another worker."""

    def __init__(self, app: Any, front: Front) -> None:
        self._app, self._front = app, front

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        path, answer = scope.get("path", "").removeprefix(scope.get("root_path", "")), self._app
        if path == _READY or (path in _GENERATING and not self._front.holds_requests):
            if refusal := self._front.refusal():
                from starlette.responses import JSONResponse

                answer = JSONResponse({"error": {"message": refusal}}, 503)
            elif path == _READY:  # The rest of being healthy is for SGLang to judge.
                scope = scope | {"path": scope["path"].removesuffix(_READY) + "/health"}
        await answer(scope, receive, send)


def add_route(server: Any, front: Front, server_args: Any) -> None:
    key, is_open = server_args.admin_api_key or server_args.api_key, internals.updates_are_open()

    async def refit(request: Any) -> Any:
        front.loop = asyncio.get_running_loop()
        return await respond(request, front.coordinator, [key] if key else [], open_to_all=is_open)

    internals.add_admin_route(server, ROUTE, refit)
    server.app.add_middleware(_Readiness, front=front)
