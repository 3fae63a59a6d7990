"""verl's server and rollout adapter for SGLang, launched with `launch_args`."""

import asyncio
import copy
import functools
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from qrefit._recipe import Recipe
from qrefit.engines.sglang import launch_args
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._config import recipe_of, refuse_unsupported
from qrefit.integrations.verl._roles import Refittable, Refitting
from qrefit.integrations.verl._stream import together

_ALL_TAGS = ("kv_cache", "weights", "cuda_graph")


class Memory:
    """Makes a repeated release or resume do nothing. SGLang 0.5.12's scheduler ends on a repeated resume."""

    def __init__(self, tokenizer: Any) -> None:
        self.released: set[str] = set()
        self._lock = asyncio.Lock()
        tokenizer.release_memory_occupation = self._once(tokenizer.release_memory_occupation, releases=True)
        tokenizer.resume_memory_occupation = self._once(tokenizer.resume_memory_occupation, releases=False)

    def _once(self, step: Callable[..., Awaitable[None]], releases: bool) -> Callable[..., Awaitable[None]]:
        async def apply(message: Any, request: Any = None) -> None:
            async with self._lock:
                due = copy.copy(message)
                due.tags = [tag for tag in message.tags or _ALL_TAGS if (tag in self.released) != releases]
                if due.tags:
                    await step(due, request)
                    self.released ^= set(due.tags)

        return apply


class Server(Refittable, _internals.stock_server("sglang")):  # type: ignore[misc]
    """verl's SGLang server, launched for qrefit."""

    async def launch_server(self, master_address: str | None = None, master_port: int | None = None) -> None:
        refuse_unsupported(self.config, lora_as_adapter=_internals.lora_as_adapter(self.model_config))
        with _internals.launching_sglang(self, functools.partial(self._revise, recipe_of(self.config))):
            await super().launch_server(master_address, master_port)
        if self.node_rank == 0:
            self._memory = Memory(self.tokenizer_manager)

    def _revise(self, recipe: Recipe, arguments: dict[str, Any]) -> dict[str, Any]:
        self._key = _internals.given_key(arguments)
        if self._key is None and _internals.is_new_sglang():
            # verl listens on the node's address, where 1.0.1 takes no update without a key.
            self._key = arguments["admin_api_key"] = secrets.token_urlsafe()
        if _internals.is_new_sglang() and arguments.pop("enable_dp_attention", False):
            # verl's recipes have the old spelling. There, `dp_size` divided the ranks instead of multiplying them.
            arguments |= {"attn_dp_size": arguments["dp_size"], "dp_size": 1}
        return launch_args(arguments["model_path"], recipe, **arguments)

    async def can_generate(self) -> bool:
        return not (self._memory.released or _internals.is_paused(self))

    async def release_memory(self, tags: list[str]) -> None:
        from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqInput

        await self.tokenizer_manager.release_memory_occupation(ReleaseMemoryOccupationReqInput(tags=tags))

    async def resume_memory(self, tags: list[str]) -> None:
        from sglang.srt.managers.io_struct import ResumeMemoryOccupationReqInput

        await self.tokenizer_manager.resume_memory_occupation(ResumeMemoryOccupationReqInput(tags=tags))


class Adapter(Refitting, _internals.stock_adapter("sglang")):  # type: ignore[misc]
    """Sleep and wake go through the server's actor: verl's HTTP client has no key, and resends after a minute."""

    async def resume(self, tags: list[str]) -> None:
        if self.config.free_cache_engine:
            await together(self._on_servers(lambda server: server.resume_memory.remote(tags)))

    async def release(self) -> None:
        tags = ["kv_cache"] if _internals.lora_as_adapter(self.model_config) else ["kv_cache", "weights"]
        if self.config.free_cache_engine:
            await together(self._on_servers(lambda server: server.release_memory.remote(tags)))

    async def _on_servers(self, call: Callable[[Any], Any]) -> None:
        await asyncio.gather(*map(call, _internals.led_servers(self)))
