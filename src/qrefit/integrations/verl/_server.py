"""verl's SGLang server, launched with `launch_args`. It is a Ray actor."""

import asyncio
import copy
import functools
import secrets
import warnings
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from qrefit._recipe import Recipe
from qrefit.engines.sglang import launch_args
from qrefit.engines.sglang._settings import Settings
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._config import recipe_of, refuse_unsupported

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


class Server(_internals.stock_server()):  # type: ignore[misc]
    """verl's SGLang server, launched for qrefit."""

    _key: str | None = None
    _metrics: Mapping[str, float] = {}

    async def launch_server(self, master_address: str | None = None, master_port: int | None = None) -> None:
        refuse_unsupported(self.config, lora_as_adapter=_internals.lora_as_adapter(self.model_config))
        with _internals.launching(self, functools.partial(self._revise, recipe_of(self.config))):
            await super().launch_server(master_address, master_port)
        if self.node_rank == 0:
            self._memory = Memory(self.tokenizer_manager)
            self._warn_of_other_activations()

    def _revise(self, recipe: Recipe, arguments: dict[str, Any]) -> dict[str, Any]:
        self._key = _internals.given_key(arguments)
        if self._key is None and _internals.is_new_sglang():
            # verl listens on the node's address, where 1.0.1 takes no update without a key.
            self._key = arguments["admin_api_key"] = secrets.token_urlsafe()
        if _internals.is_new_sglang() and arguments.pop("enable_dp_attention", False):
            # verl's recipes have the old spelling. There, `dp_size` divided the ranks instead of multiplying them.
            arguments |= {"attn_dp_size": arguments["dp_size"], "dp_size": 1}
        return launch_args(arguments["model_path"], recipe, **arguments)

    def _warn_of_other_activations(self) -> None:
        """A link that gets only a stream cannot see this. Nor can a server see every `qat` block."""
        settings = Settings.from_server_args(self.tokenizer_manager.server_args)
        if not settings:
            return
        served = settings.recipe.activations if settings.kernels is None else settings.kernels
        if served != recipe_of(self.config).activations:
            spelled = str(served).lower().replace("'", "")
            warnings.warn(
                "Unless the actor sends its shards, QAT rounds activations otherwise than this server's kernels do. "
                f"If you use it, add `activations: {spelled}` to rollout.quantization.",
                stacklevel=1,
            )

    def get_link_arguments(self) -> tuple[str, str | None]:
        """The URL and the key."""
        host, port = self.get_server_address()
        return f"http://{f'[{host}]' if ':' in host else host}:{port}", self._key

    async def record_update(self, step: int | None, metrics: Mapping[str, float]) -> None:
        self._metrics = metrics
        if step is not None:
            await self.set_global_steps(step)

    def get_update(self) -> tuple[Mapping[str, float], bool]:
        """The last update's metrics, and whether a request would run now."""
        return self._metrics, not (self._memory.released or _internals.is_paused(self))

    async def release_memory(self, tags: list[str]) -> None:
        from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqInput

        await self.tokenizer_manager.release_memory_occupation(ReleaseMemoryOccupationReqInput(tags=tags))

    async def resume_memory(self, tags: list[str]) -> None:
        from sglang.srt.managers.io_struct import ResumeMemoryOccupationReqInput

        await self.tokenizer_manager.resume_memory_occupation(ResumeMemoryOccupationReqInput(tags=tags))
