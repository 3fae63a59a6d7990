"""verl's rollout adapter, with a link in place of SGLang's update route. Every rank has one."""

import asyncio
from collections.abc import Callable
from typing import Any

from qrefit._errors import RecipeError
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._config import DELTA, refuse_unsupported
from qrefit.integrations.verl._stream import together
from qrefit.integrations.verl._updater import Updater


class Adapter(_internals.stock_adapter()):  # type: ignore[misc]
    """Sleep and wake go through the server's actor: verl's HTTP client has no key, and resends after a minute."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        refuse_unsupported(self.config, lora_as_adapter=_internals.lora_as_adapter(self.model_config))
        self._updater: Updater | None = None

    async def resume(self, tags: list[str]) -> None:
        if self.config.free_cache_engine:
            await together(self._on_servers(lambda server: server.resume_memory.remote(tags)))

    async def release(self) -> None:
        tags = ["kv_cache"] if _internals.lora_as_adapter(self.model_config) else ["kv_cache", "weights"]
        if self.config.free_cache_engine:
            await together(self._on_servers(lambda server: server.release_memory.remote(tags)))

    async def _on_servers(self, call: Callable[[Any], Any]) -> None:
        await asyncio.gather(*map(call, _internals.led_servers(self)))

    async def update_weights(
        self, weights: Any, global_steps: int | None = None, wire_format: str = "named_tensors", **kwargs: Any
    ) -> None:
        if wire_format == _internals.BACKEND:  # The actor's ranks send to the servers themselves.
            return
        if wire_format != "named_tensors":
            raise RecipeError(DELTA if wire_format == "delta_flush" else f"qrefit cannot read {wire_format!r}.")
        if self._updater is None:
            await together(self._start())
        assert self._updater is not None
        await self._updater.update(weights, global_steps, kwargs.get("base_sync_done") and kwargs.get("peft_config"))

    async def _start(self) -> None:
        self._updater = Updater(self.config, "naive", _internals.led_servers(self))
