"""An `sglang.Engine` in the trainer's process."""

import asyncio
from typing import Any

from qrefit._errors import SyncError
from qrefit._transport.wire import Message, Payload
from qrefit.engines.sglang._plugin import internals
from qrefit.engines.sglang._plugin.front import front_of


class EngineEndpoint:
    """A link's way to an `sglang.Engine` in this process."""

    name = "the SGLang engine"

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        front = front_of(engine.tokenizer_manager)
        if front is None:
            raise SyncError(
                "This SGLang engine was not launched for qrefit, or its plugin did not load. Start it with "
                "sglang.Engine(**launch_args(...)), with qrefit installed and not left out of SGLANG_PLUGINS."
            )
        self._front = front
        idle = not engine.loop.is_running() and asyncio._get_running_loop() is None
        if idle and engine.tokenizer_manager.event_loop is None:
            engine.loop.run_until_complete(internals.start_listening(engine.tokenizer_manager))

    def check_thread(self, background: bool = False) -> None:
        """A link's calls block, so they must not be made on the loop that has to answer them."""
        self._front.loop = self._engine.tokenizer_manager.event_loop or self._engine.loop
        if asyncio._get_running_loop() is self._front.loop:
            raise SyncError("This call would block the engine's own event loop. Use `await asyncio.to_thread(...)`.")
        if background and not self._front.loop.is_running():
            raise SyncError(
                "An sglang.Engine takes one call at a time, so it cannot sync in the background. Use a URL."
            )

    def call(self, message: Message, payload: Payload = b"") -> Message:
        self.check_thread()
        with self._front.called():
            return self._front.coordinator.handle(message, payload)

    def close(self) -> None:
        """The engine outlives its links."""
