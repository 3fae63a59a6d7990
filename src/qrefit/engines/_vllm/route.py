"""Adds qrefit's HTTP routes to an app that serves vLLM's async engine."""

import asyncio
import os
from typing import Any

from qrefit._errors import RecipeError
from qrefit._transport.http import ROUTE
from qrefit._transport.route import respond
from qrefit.engines._vllm.endpoint import front_of
from qrefit.engines._vllm.front import Front, refusal

# vLLM's own /health passes in a blocked engine, since launchers wait for it before the first sync.
_READY = "/health_weights"


class Middleware:
    """ASGI middleware that adds the routes `/qrefit` and `/health_weights`.

    An app from vLLM's `build_app` takes it as `--middleware qrefit.engines.vllm.Middleware`. Any other takes it with
    `app.add_middleware(Middleware, engine=engine, api_key=key)`.

    Args:
        app: The app that answers all other requests.
        engine: An `AsyncLLM` that was started with `launch_args`. By default `app.state.engine_client`.
        api_key: The key that `connect` must give. By default those of vLLM's `--api-key`, else `VLLM_API_KEY`. Without
            any, only the same host may sync.
    """

    def __init__(self, app: Any, *, engine: Any = None, api_key: str | None = None) -> None:
        self._app, self._engine, self._key = app, engine, api_key

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        path, answer = scope.get("path", "").removeprefix(scope.get("root_path", "")), self._app
        if scope["type"] == "http" and path in (ROUTE, _READY):
            answer = await self._answer(path, scope, receive)
        await answer(scope, receive, send)

    async def _answer(self, path: str, scope: Any, receive: Any) -> Any:
        from starlette.requests import Request
        from starlette.responses import JSONResponse, Response

        state = getattr(scope.get("app"), "state", None)
        engine = self._engine or getattr(state, "engine_client", None)
        if engine is None or not isinstance(front := front_of(engine), Front):
            raise RecipeError("qrefit's middleware has no async engine. Give it one, as `engine=`.")
        front.loop = asyncio.get_running_loop()
        if path == ROUTE:
            return await respond(Request(scope, receive), front.coordinator, self._keys(state))
        reason = front.blocked or ("Its weights are released." if front.coordinator.asleep else None)
        if reason or engine.errored:
            return JSONResponse({"error": {"message": refusal(reason) if reason else "The engine has died."}}, 503)
        return Response()

    def _keys(self, state: Any) -> list[str]:
        if self._key:
            return [self._key]
        keys = getattr(getattr(state, "args", None), "api_key", None) or os.environ.get("VLLM_API_KEY", "")
        return [key for key in ([keys] if isinstance(keys, str) else keys) if key]
