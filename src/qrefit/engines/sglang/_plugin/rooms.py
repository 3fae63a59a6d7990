"""The gate of an engine that serves only prefill or only decoding. It knows a request by its bootstrap room."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any


class Rooms:
    """All of it runs on SGLang's event loop."""

    def __init__(self) -> None:
        self._running: Counter[int] = Counter()
        self._only: frozenset[int] | None = None
        self._changed = asyncio.Condition()

    @property
    def is_closed(self) -> bool:
        return self._only is not None

    async def admit(self, only: Collection[int] | None) -> list[int]:
        """Lets in requests in these rooms, or with None all. Returns the rooms of those that are in."""
        async with self._changed:
            self._only = None if only is None else frozenset(only)
            self._changed.notify_all()
        return list(self._running)

    @asynccontextmanager
    async def entered(self, request: Any) -> AsyncIterator[None]:
        given = getattr(request, "bootstrap_room", None)
        rooms = Counter(room for room in (given if isinstance(given, list) else [given]) if type(room) is int)
        async with self._changed:
            await self._changed.wait_for(lambda: self._only is None or not self._only.isdisjoint(rooms))
            self._running += rooms
        try:
            yield
        finally:
            self._running -= rooms
