"""A `vllm.LLM` or an async engine in the trainer's process."""

import asyncio
from typing import Any

from qrefit._errors import SyncError
from qrefit._transport.wire import Message, Payload
from qrefit.engines._vllm import NAME
from qrefit.engines._vllm.front import Front
from qrefit.engines._vllm.offline import OfflineFront


def front_of(engine: Any) -> Front | OfflineFront:
    """Raises unless the engine was launched for qrefit."""
    front: Front | OfflineFront | None = getattr(getattr(engine, "llm_engine", engine), "_qrefit_front", None)
    if front is None:
        raise SyncError(
            f"This {type(engine).__name__} was not launched for qrefit, or its plugin did not load. Start it with the "
            f"keywords of qrefit.engines.vllm.launch_args, with qrefit installed and {NAME} not left out of "
            "VLLM_PLUGINS."
        )
    return front


class EngineEndpoint:
    """A link's way to an engine of vLLM's in this process."""

    name = "the vLLM engine"

    def __init__(self, engine: Any) -> None:
        self._front = front = front_of(engine)
        self.is_local = isinstance(front, OfflineFront) and front.is_local
        self.check_thread()

    def check_thread(self, background: bool = False) -> None:
        """A link's calls block, so they must not be made on the loop that has to answer them."""
        if isinstance(self._front, OfflineFront):
            if background:
                raise SyncError("A vllm.LLM takes one call at a time, so it cannot sync in the background. Use `sync`.")
            self._front.note_caller()
        else:
            _require_loop(self._front)

    def call(self, message: Message, payload: Payload = b"") -> Message:
        if isinstance(self._front, Front):
            _require_loop(self._front)
        return self._front.coordinator.handle(message, payload)

    def close(self) -> None:
        """The engine outlives its links."""


def _require_loop(front: Front) -> None:
    running = asyncio._get_running_loop()
    front.loop = front.loop or running
    if front.loop is None or not front.loop.is_running():
        raise SyncError(
            "The async engine's event loop is not running. Make the engine in a coroutine, and use the link through "
            "`await asyncio.to_thread(...)`."
        )
    if running is front.loop:
        raise SyncError("This call would block the engine's own event loop. Use `await asyncio.to_thread(...)`.")
