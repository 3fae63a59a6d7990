"""The coordinator's host, in the tokenizer's process: it holds requests back, and relays steps to the ranks.

The coordinator runs in threads. All else here runs on SGLang's event loop.
"""

import asyncio
import concurrent.futures
import json
import threading
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from operator import itemgetter
from typing import Any, TypeVar

from qrefit._errors import EngineBlocked, SyncError
from qrefit._transaction import Coordinator
from qrefit._transaction.journal import Journal
from qrefit._transaction.messages import Continue, End, Join, Suspend, Typed
from qrefit._transaction.scores import Scores
from qrefit._transaction.supervisor import Supervisor
from qrefit._transport.wire import Message
from qrefit.engines.sglang._plugin import internals, scoring
from qrefit.engines.sglang._plugin.loras import Names
from qrefit.engines.sglang._plugin.rooms import Rooms
from qrefit.engines.sglang._plugin.stages import LaterStages
from qrefit.engines.sglang._settings import Settings, groups_hear_apart, has_attention_groups, serves_lora

T = TypeVar("T")
Proceed = Callable[[], Awaitable[Any]]

_POLL_SECONDS = 0.02


class _Refusal(EngineBlocked, ValueError):
    """SGLang's routes turn a ValueError into an error reply."""


def front_of(tokenizer: Any) -> "Front | None":
    return getattr(tokenizer, "_qrefit_front", None)


def _concerns_weights(request: Any) -> bool:
    return not request.tags or "weights" in request.tags


class Front:
    """The coordinator's host in SGLang's tokenizer manager.

    Its pause is its own: it neither lifts a user's `pause_generation`, nor can be lifted by one.
    """

    def __init__(self, tokenizer: Any, server_args: Any, settings: Settings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._sleep_wipes = not server_args.enable_weights_cpu_backup
        self._stages = LaterStages(server_args.pp_size) if server_args.pp_size > 1 else None
        self._apart = groups_hear_apart(server_args)
        self._role = None if server_args.disaggregation_mode == "null" else server_args.disaggregation_mode
        self._deterministic = bool(server_args.enable_deterministic_inference)
        self._rooms = Rooms()
        self.loop: asyncio.AbstractEventLoop | None = None
        self._writer: asyncio.Future[None] | None = None
        self._running = asyncio.Event()
        self._running.set()
        self._user_suspends = False
        self._ahead: list[Message] = []  # Steps that go with the next one.
        self._unread = 0  # Requests whose last reply so far their client has not taken.
        self._callers: set[object] = set()
        self._driving = threading.Lock()  # Held by the step that runs the loop.
        self._blocked: str | None = None
        self._version: int | None = None
        blocked = "It started on dummy weights." if server_args.load_format == "dummy" else None
        supervisor = Supervisor(title="sglang::", spread=server_args.nnodes > 1)
        journal = Journal("sglang.qrefit", metrics=bool(server_args.enable_metrics))
        half, arguments = self if self._role else None, internals.resolved_arguments(server_args)
        self._loras = (
            Names(tokenizer, self._run, pins_all=has_attention_groups(server_args)) if serves_lora(arguments) else None
        )
        self.coordinator = Coordinator(
            self, blocked=blocked, supervisor=supervisor, journal=journal, half=half, lora_host=self._loras
        )
        tokenizer._qrefit_front = self

    @contextmanager
    def called(self) -> Iterator[None]:
        """The loop of an `sglang.Engine` runs only during a call. Within this, a step that needs it runs it."""
        self._callers.add(token := object())
        try:
            yield
        finally:
            self._callers.remove(token)
            if not self._callers:
                with self._driving:  # A step that has outlasted its call leaves the loop, which the user runs next.
                    pass

    def _drive(self, future: concurrent.futures.Future[Any]) -> bool:
        """Runs the loop for a moment, or until `future` is done. False if that is not for this thread to do."""
        assert self.loop is not None
        if not self._callers or not self._driving.acquire(blocking=False):
            return False
        try:
            if drives := bool(self._callers) and not self.loop.is_running():
                done = asyncio.wrap_future(future, loop=self.loop)
                done.add_done_callback(lambda done: done.cancelled() or done.exception())  # `_run` raises it.
                self.loop.run_until_complete(asyncio.wait([done], timeout=_POLL_SECONDS))
            return drives
        finally:
            self._driving.release()

    # The coordinator's `Host` and `Half`.

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        assert self.loop is not None
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        while not future.done():
            if not self._drive(future):
                concurrent.futures.wait([future], _POLL_SECONDS)
        return future.result()

    async def _ask(self, *steps: Message) -> list[list[Message]]:
        """Each rank's replies, up to its first error. The steps share one trip, which takes longer than most do."""
        ahead, self._ahead = self._ahead, []
        if self._stages and Suspend().to_dict() in (*ahead, *steps):
            await internals.pause_stages(self._tokenizer)
        trip = uuid.uuid4().hex
        parts = [trip.encode(), *(json.dumps(step).encode() for step in (*ahead, *steps))]
        groups = sorted(map(json.loads, await internals.ask_ranks(self._tokenizer, parts)), key=itemgetter(0))
        ranks: list[list[Message]] = []
        for _, store, first_stage in groups:
            ranks += first_stage
            if first_stage and self._stages:
                ranks += await asyncio.wrap_future(self._stages.replies(store, trip))
        return [replies[len(ahead) :] or replies[-1:] for replies in ranks]

    async def _require(self, step: Typed, *more: Typed) -> bool:
        """Raises if a rank fails at `step`. Returns whether all have taken the others too."""
        ranks = await self._ask(step.to_dict(), *(each.to_dict() for each in more))
        for first, *_ in ranks:
            if "error" in first:
                raise SyncError(first["error"])
        return not any("error" in replies[-1] for replies in ranks)

    def ranks(self, message: Message) -> list[Message]:
        if self._stages or self._apart:  # Some hear of it only once others are done, so none must wait for them.
            if message["op"] == Join.op:
                raise SyncError("This engine's ranks cannot join one broadcast. Upgrade the trainer's qrefit.")
            message = message | {"onward": False}
        return [reply for [reply] in self._run(self._ask(message))]

    def pause(self, in_flight: str, check: Callable[[], None]) -> None:
        self._run(self._pause(in_flight, check))

    def resume(self) -> bool:
        return self._run(self._resume())

    def publish(self, version: int | None, blocked: str | None) -> None:
        self._version, self._blocked = version, blocked
        if version is not None:
            internals.set_version(self._tokenizer, str(version))

    def describe(self) -> Message:
        if dead := internals.dead_hooks():
            raise SyncError(f"qrefit's hook on {dead[0]} is not live.")
        return {
            "engine": f"sglang {internals.version()}",
            "weight_only": list(self._settings.weight_only),
            "role": self._role,
            "deterministic": self._deterministic,
        }

    def admit_only(self, rooms: list[int] | None) -> list[int]:
        return self._run(self._rooms.admit(rooms))

    def drain(self, in_flight: str, check: Callable[[], None]) -> None:
        self._run(self._drain(in_flight, check))

    def score(self, prompts: list[list[int]], steps: int, seconds: float) -> Scores:
        return self._run(asyncio.wait_for(scoring.score(self._tokenizer, prompts, steps), seconds))

    def _is_drained(self) -> bool:
        """Whether all that still hold the reader lock have ended, and wait only for their clients to read on."""
        return internals.readers(self._tokenizer) <= self._unread and not internals.is_generating(self._tokenizer)

    async def _drain(self, in_flight: str, check: Callable[[], None], done: asyncio.Future[None] | None = None) -> None:
        """`done` may tell sooner than a poll that no request runs."""
        done = done or asyncio.get_running_loop().create_future()
        await asyncio.wait([done], timeout=0)
        if in_flight == "abort" and self._user_suspends and not done.done() and not self._is_drained():
            await self._require(Suspend())  # A request that is paused in place cannot end.
        while not done.done() and not self._is_drained():
            check()
            if in_flight == "abort":
                self._tokenizer.abort_request(abort_all=True)
            elif self._user_suspends:
                raise SyncError(
                    "Requests are held by pause_generation, so they cannot drain. "
                    "Continue them first, or connect with in_flight='continue' or 'abort'."
                )
            await asyncio.wait([done], timeout=_POLL_SECONDS)

    async def _pause(self, in_flight: str, check: Callable[[], None]) -> None:
        if in_flight != "continue":
            # From here on new requests queue behind the lock, as they do for a stock update.
            self._writer = writer = asyncio.ensure_future(self._tokenizer.model_update_lock.acquire_writer())
            await self._drain(in_flight, check, writer)
        self._running.clear()
        if self._apart:  # Until the last group has heard, the others' experts still run its tokens.
            await self._require(Suspend())
        self._ahead = [Suspend().to_dict()]

    async def _resume(self) -> bool:
        try:
            if self._blocked and self._writer is None:
                # Suspended requests must not go on under a mixture. Those at the gate fail as they pass it.
                self._running.set()
                while await self._tokenizer.model_update_lock.is_locked() and not self._is_drained():
                    self._tokenizer.abort_request(abort_all=True)
                    await asyncio.sleep(_POLL_SECONDS)
            ended = await self._require(Continue(version=self._version, run=not self._user_suspends), End())
            if self._stages and not self._user_suspends:
                await internals.continue_stages(self._tokenizer)
        except BaseException:
            # Unless they are refused, requests that got through would wait in a scheduler that does not run.
            if self._blocked:
                await self._open_gates()
            raise
        await self._open_gates()
        return ended

    async def _open_gates(self) -> None:
        writer, self._writer = self._writer, None
        self._running.set()
        if writer is not None and writer.cancel():
            await asyncio.wait([writer])
            await internals.wake_readers(self._tokenizer)
        elif writer is not None:
            await self._tokenizer.model_update_lock.release_writer()

    # What the hooks call.

    async def relay(self, request: Any, replies: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """A request's replies, unchanged. It has sent all its parts to the scheduler before the first."""
        with self._loras.serving(request) if self._loras else nullcontext():
            async with self._rooms.entered(request) if self._role else nullcontext(), aclosing(replies):
                async for reply in replies:
                    self._unread += 1
                    try:
                        yield reply
                    finally:
                        self._unread -= 1

    @property
    def holds_requests(self) -> bool:
        """Whether a sync or the user has new requests wait. An engine that is blocked now may serve them after all."""
        in_sync = self._writer is not None or not self._running.is_set() or self._rooms.is_closed
        return in_sync or internals.is_paused(self._tokenizer)

    def refusal(self) -> str | None:
        """Why it does not generate, if it does not."""
        reason = self._blocked or ("Its weights are released." if self.coordinator.asleep else None)
        return reason and f"The engine refuses to generate until a sync succeeds. {reason}"

    async def admit(self, proceed: Proceed, request: Any) -> Any:
        while not self._running.is_set():
            await self._running.wait()
        # Launchers wait for a health check before the first sync, and its output reaches nobody.
        if (refusal := self.refusal()) and (self.coordinator.asleep or not internals.is_health_check(request)):
            internals.forget_request(self._tokenizer, request)
            raise _Refusal(refusal)
        return await proceed()

    async def user_pause(self, proceed: Proceed, request: Any) -> Any:
        while not self._running.is_set():
            await self._running.wait()
        pauses = hasattr(request, "mode")
        self._user_suspends = pauses and (request.mode != "abort" or self._user_suspends)
        if not pauses and (self._blocked or self.coordinator.asleep):
            # Requests that the pause held are past `admit`, and would go on under wiped weights.
            self._tokenizer.abort_request(abort_all=True)
        return await proceed()

    async def sleep(self, proceed: Proceed, request: Any) -> Any:
        if not _concerns_weights(request):
            return await proceed()
        self.loop = loop = asyncio.get_running_loop()

        def release() -> None:
            self._run(_awaited(proceed))

        return await loop.run_in_executor(None, self.coordinator.sleep, release, self._sleep_wipes)

    async def wake(self, proceed: Proceed, request: Any) -> Any:
        await proceed()
        if _concerns_weights(request) and self.coordinator.asleep:
            self.loop = loop = asyncio.get_running_loop()
            await loop.run_in_executor(None, self.coordinator.wake)


async def _awaited(proceed: Proceed) -> Any:
    return await proceed()
