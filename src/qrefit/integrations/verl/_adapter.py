"""verl's rollout adapter, with a link in place of SGLang's update route. Every rank has one."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import torch.distributed as dist

from qrefit._connect import connect
from qrefit._errors import QrefitError, RecipeError, SyncError
from qrefit._link import Link
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._config import DELTA, LORA, link_options, recipe_of, refuse_unsupported
from qrefit.integrations.verl._stream import Blocking, in_thread

logger = logging.getLogger("qrefit.verl")


class Adapter(_internals.stock_adapter()):  # type: ignore[misc]
    """Sleep and wake go through the server's actor: verl's HTTP client has no key, and resends after a minute."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        refuse_unsupported(self.config, lora_as_adapter=_internals.lora_as_adapter(self.model_config))
        self._recipe, self._options = recipe_of(self.config), link_options(self.config)
        self._link: Link | None = None

    async def resume(self, tags: list[str]) -> None:
        if self.config.free_cache_engine:
            await self._together(lambda server: server.resume_memory.remote(tags))

    async def release(self) -> None:
        if self.config.free_cache_engine:
            await self._together(lambda server: server.release_memory.remote(["kv_cache", "weights"]))

    async def update_weights(
        self, weights: Any, global_steps: int | None = None, wire_format: str = "named_tensors", **kwargs: Any
    ) -> None:
        stream, refusal = Blocking(weights), None
        if wire_format != "named_tensors":
            refusal = RecipeError(DELTA if wire_format == "delta_flush" else f"qrefit cannot read {wire_format!r}.")
        elif kwargs.get("peft_config"):
            refusal = RecipeError(LORA)
        await self._together(lambda server: self._lead(server, stream, global_steps), stream, refusal)

    async def _together(
        self, lead: Callable[[Any], Awaitable[None]], stream: Iterable[Any] = (), failure: Exception | None = None
    ) -> None:
        """A collective call, in which each server's leader acts. If one fails, every rank raises."""
        try:
            if failure is None and (server := _internals.led_server(self)) is not None:
                await lead(server)
        except Exception as error:
            failure = error
        await in_thread(lambda: _finish(stream, failure))

    async def _lead(self, server: Any, stream: Iterable[Any], global_steps: int | None) -> None:
        if self._link is None:
            url, key = await server.get_link_arguments.remote()
            self._link = await in_thread(lambda: connect(url, self._recipe, api_key=key, **self._options))
        link = self._link

        def sync() -> None:
            try:
                logger.info("Replica %d: %s", self.replica_rank, link.sync(stream, version=global_steps))
            finally:
                link._free_buffers()  # The KV cache is about to come back, and then the trainer needs the memory.

        await in_thread(sync)
        if global_steps is not None:
            await server.set_global_steps.remote(global_steps)


def _finish(stream: Iterable[Any], failure: Exception | None) -> None:
    """Reads the stream to its end, since each item is a collective call. Then the ranks compare outcomes.

    If the stream itself fails, the other ranks are waiting in its next call. Only raising at once ends the job.
    """
    deque(stream, maxlen=0)
    outcomes: list[str | None] = [None] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(outcomes) > 1:
        kind = "" if isinstance(failure, QrefitError) else f"{type(failure).__name__}: "
        dist.all_gather_object(outcomes, failure and f"{kind}{failure}")
    if failure is not None:
        raise failure
    for rank, outcome in enumerate(outcomes):
        if outcome is not None:
            raise SyncError(f"The rollout failed on rank {rank}. {outcome}")
