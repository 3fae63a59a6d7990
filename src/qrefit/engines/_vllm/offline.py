"""The coordinator's host in a `vllm.LLM`, which has no event loop and takes one call at a time."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from qrefit._errors import EngineBlocked, SyncError
from qrefit._transaction import Coordinator
from qrefit._transaction.journal import Journal
from qrefit._transaction.scores import Scores
from qrefit._transaction.supervisor import Supervisor
from qrefit._transport.wire import Message
from qrefit.engines._vllm.front import refusal


class OfflineClient(Protocol):
    """What the front needs from the engine of a `vllm.LLM`. The methods are those of `Client`."""

    def ask(self, text: str) -> list[str]: ...

    def is_busy(self) -> bool: ...

    def pause(self) -> None: ...

    def resume(self, version: int | None) -> None: ...

    def score(self, prompts: list[list[int]], steps: int, seconds: float) -> Scores: ...

    def describe(self) -> Message: ...


class OfflineFront:
    """The coordinator's host in a `vllm.LLM`.

    Requests advance only while their caller generates, so a sync cannot wait for them, and refuses to start among them.
    Without a `supervisor`, the engine's one worker is in this process.
    """

    def __init__(
        self, client: OfflineClient, journal: Journal, *, blocked: str | None, supervisor: Supervisor | None
    ) -> None:
        self._client = client
        self.is_local = supervisor is None
        self._turn = threading.Condition()  # vLLM's client is not safe in threads, and a lease ends in one of its own.
        self._paused = False
        self._syncing: int | None = None  # The thread that last brought a link's message.
        self.blocked: str | None = None
        self.version: int | None = None
        self.coordinator = Coordinator(self, blocked=blocked, supervisor=supervisor, journal=journal)

    def note_caller(self) -> None:
        """Call in the thread that uses a link."""
        self._syncing = threading.get_ident()

    @contextmanager
    def between_syncs(self) -> Iterator[None]:
        """Waits until no sync has the engine paused. None pauses it before the block has ended."""
        with self._turn:
            if self._paused and self._syncing == threading.get_ident():
                raise SyncError("The engine was called from inside a sync, which it would wait for without end.")
            self._turn.wait_for(lambda: not self._paused)
            yield

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """Wraps a request's way into the scheduler."""
        with self.between_syncs():
            if self.blocked:
                raise EngineBlocked(refusal(self.blocked))
            yield

    def ranks(self, message: Message) -> list[Message]:
        with self._turn:
            return [json.loads(reply) for reply in self._client.ask(json.dumps(message))]

    def pause(self, in_flight: str, check: Callable[[], None]) -> None:
        with self._turn:
            if self._client.is_busy():
                raise SyncError(
                    "This vllm.LLM has unfinished requests, and takes one call at a time. Sync between two calls to "
                    "`generate`, or use the async engine."
                )
            self._paused = True
            self._client.pause()

    def resume(self) -> None:
        with self._turn:
            try:
                self._client.resume(self.version)
            finally:
                self._paused = False
                self._turn.notify_all()

    def publish(self, version: int | None, blocked: str | None) -> None:
        self.version, self.blocked = version, blocked

    def describe(self) -> Message:
        return self._client.describe()

    def score(self, prompts: list[list[int]], steps: int, seconds: float) -> Scores:
        with self.admitting():
            if self._client.is_busy():
                raise SyncError("This vllm.LLM has unfinished requests. Check between two calls to `generate`.")
            return self._client.score(prompts, steps, seconds)
