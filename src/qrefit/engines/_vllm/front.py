"""The coordinator's host, in the API server's process: it holds requests back, and relays steps to the workers.

The coordinator runs in threads. All else here runs on vLLM's event loop.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeVar

from qrefit._errors import EngineBlocked
from qrefit._transaction import Coordinator
from qrefit._transaction.journal import Journal
from qrefit._transaction.scores import Scores
from qrefit._transaction.supervisor import Supervisor
from qrefit._transport.wire import Message

T = TypeVar("T")


class Client(Protocol):
    """What the front needs from vLLM's engine client."""

    async def ask(self, text: str) -> list[str]:
        """Every worker's reply to a message."""

    def is_busy(self) -> bool:
        """Whether any request is unfinished, be it running, queued or preempted."""

    async def pause(self, in_flight: str) -> None:
        """Stops the scheduler, drops its caches, and opens a weight update."""

    async def resume(self, version: int | None) -> None:
        """Undoes all that `pause` got to. Without a version, what requests are left are aborted first."""

    async def score(self, prompts: list[list[int]], steps: int) -> Scores: ...

    def describe(self) -> Message: ...


class Front:
    """The coordinator's host in vLLM's API server.

    Make it on the event loop. New requests wait here during a sync, where vLLM's own pause would reject them.
    """

    def __init__(self, client: Client, journal: Journal | None = None) -> None:
        self._client = client
        self._loop = asyncio.get_running_loop()
        self._open = asyncio.Event()
        self._open.set()
        self._entering = 0
        self._blocked: str | None = None
        self._version: int | None = None
        self.coordinator = Coordinator(self, supervisor=Supervisor(), journal=journal)

    async def admit(self, enter: Callable[[], Awaitable[T]]) -> T:
        """Has a request `enter` the scheduler, once no sync is in progress."""
        while not self._open.is_set():
            await self._open.wait()
        if self._blocked:
            raise EngineBlocked(f"The engine refuses to generate until a sync succeeds. {self._blocked}")
        self._entering += 1
        try:
            return await enter()
        finally:
            self._entering -= 1

    async def _pause(self, in_flight: str, check: Callable[[], None]) -> None:
        self._open.clear()
        # vLLM's own drain leaves preempted requests in its queue, with the tokens that they have so far.
        while self._entering or (in_flight == "drain" and self._client.is_busy()):
            check()
            await asyncio.sleep(0.001)
        await self._client.pause(in_flight)

    async def _resume(self) -> None:
        if self._blocked:  # Requests get their error, whether or not the scheduler goes on.
            self._open.set()
        await self._client.resume(self._version)
        self._open.set()

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def ranks(self, message: Message) -> list[Message]:
        return [json.loads(reply) for reply in self._run(self._client.ask(json.dumps(message)))]

    def pause(self, in_flight: str, check: Callable[[], None]) -> None:
        self._run(self._pause(in_flight, check))

    def resume(self) -> None:
        self._run(self._resume())

    def publish(self, version: int | None, blocked: str | None) -> None:
        self._version, self._blocked = version, blocked

    def describe(self) -> Message:
        return self._client.describe()

    def score(self, prompts: list[list[int]], steps: int, seconds: float) -> Scores:
        return self._run(asyncio.wait_for(self._client.score(prompts, steps), seconds))
