"""The coordinator's host in vLLM's async engine: it holds requests back, and relays steps to the workers.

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

DUMMY = "It started on dummy weights."
_POLL_SECONDS = 0.001


def refusal(blocked: str) -> str:
    return f"The engine refuses to generate until a sync succeeds. {blocked}"


class Client(Protocol):
    """What the front needs from vLLM's engine client."""

    async def ask(self, text: str) -> list[str]:
        """Every worker's reply to a message."""

    def is_busy(self) -> bool:
        """Whether a drain has any request to wait for. Raises SyncError for one that would never end."""

    async def pause(self, in_flight: str) -> None:
        """Stops the scheduler, unless the user has, drops its caches, and opens a weight update."""

    async def resume(self, version: int | None) -> None:
        """Undoes all that `pause` got to. Without a version, what requests are left are aborted first."""

    async def score(self, prompts: list[list[int]], steps: int) -> Scores: ...

    def describe(self) -> Message: ...


class Front:
    """The coordinator's host in vLLM's async engine.

    New requests wait here during a sync, where vLLM's own pause would reject them. Its pause is its own: it neither
    lifts a user's, nor can be lifted by one. `blocked` is the reason why the engine starts without weights, if it does.
    """

    def __init__(
        self, client: Client, journal: Journal | None = None, *, blocked: str | None = None, spread: bool = False
    ) -> None:
        self._client = client
        self.loop = asyncio._get_running_loop()  # An engine that is made outside one gets it with its first call.
        self._open = asyncio.Event()
        self._open.set()
        self._entering = 0  # Requests and calls that a sync has to wait for.
        self.blocked: str | None = None
        self.version: int | None = None
        self.coordinator = Coordinator(self, blocked=blocked, supervisor=Supervisor(spread=spread), journal=journal)

    async def between_syncs(self, call: Callable[[], Awaitable[T]]) -> T:
        """Waits until no sync has the engine paused. None pauses it before the call has ended."""
        self.loop = asyncio.get_running_loop()
        while not self._open.is_set():
            await self._open.wait()
        self._entering += 1
        try:
            return await call()
        finally:
            self._entering -= 1

    async def admit(self, enter: Callable[[], Awaitable[T]]) -> T:
        """Has a request `enter` the scheduler, once no sync is in progress."""

        async def unless_blocked() -> T:
            if self.blocked:
                raise EngineBlocked(refusal(self.blocked))
            return await enter()

        return await self.between_syncs(unless_blocked)

    async def sleep(self, release: Callable[[], Coroutine[Any, Any, None]], *, wipes: bool) -> None:
        """Has the engine `release` its weights' memory. A sync that is in progress fails."""
        self.loop = asyncio.get_running_loop()
        await asyncio.to_thread(self.coordinator.sleep, lambda: self._run(release()), wipes)

    async def wake(self) -> None:
        """Call once the weights' memory is back."""
        await asyncio.to_thread(self.coordinator.wake)

    async def _pause(self, in_flight: str, check: Callable[[], None]) -> None:
        self._open.clear()
        # vLLM's own drain leaves preempted requests in its queue, with the tokens that they have so far.
        while self._entering or (in_flight == "drain" and self._client.is_busy()):
            check()
            await asyncio.sleep(_POLL_SECONDS)
        await self._client.pause(in_flight)

    async def _resume(self) -> None:
        if self.blocked:  # Requests get their error, whether or not the scheduler goes on.
            self._open.set()
        await self._client.resume(self.version)
        self._open.set()

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        assert self.loop is not None
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def ranks(self, message: Message) -> list[Message]:
        return [json.loads(reply) for reply in self._run(self._client.ask(json.dumps(message)))]

    def pause(self, in_flight: str, check: Callable[[], None]) -> None:
        self._run(self._pause(in_flight, check))

    def resume(self) -> None:
        self._run(self._resume())

    def publish(self, version: int | None, blocked: str | None) -> None:
        self.version, self.blocked = version, blocked

    def describe(self) -> Message:
        return self._client.describe()

    def score(self, prompts: list[list[int]], steps: int, seconds: float) -> Scores:
        return self._run(asyncio.wait_for(self._client.score(prompts, steps), seconds))
