"""Adds the HTTP route to SGLang's server."""

import asyncio
from typing import Any

from qrefit._transport.http import ROUTE
from qrefit._transport.route import respond
from qrefit.engines.sglang._plugin import internals
from qrefit.engines.sglang._plugin.front import Front


def add_route(server: Any, front: Front, server_args: Any) -> None:
    key = server_args.admin_api_key or server_args.api_key

    async def refit(request: Any) -> Any:
        front.loop = asyncio.get_running_loop()
        # Without a key, 0.5.12's own update routes are open to all, and 1.0.1's to none.
        return await respond(request, front.coordinator, [key] if key else [], open_to_all=internals.is_old())

    internals.add_admin_route(server, ROUTE, refit)
