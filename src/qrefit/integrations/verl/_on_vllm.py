"""verl's server and rollout adapter for vLLM, launched with `launch_args`."""

import secrets
from typing import Any

from qrefit.engines.vllm import Middleware, launch_args
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._config import recipe_of, refuse_unsupported
from qrefit.integrations.verl._roles import Refittable, Refitting


class Server(Refittable, _internals.stock_server("vllm")):  # type: ignore[misc]
    """Its key opens only qrefit's route, so verl's own clients need none."""

    async def launch_server(self, *args: Any, **kwargs: Any) -> None:
        refuse_unsupported(self.config, lora_as_adapter=_internals.lora_as_adapter(self.model_config))
        self._key = secrets.token_urlsafe()
        with _internals.launching_vllm(self, self._revise, f"{__name__}.WorkerExtension", self._with_route):
            await super().launch_server(*args, **kwargs)

    def _revise(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return launch_args(self.model_config.local_path, recipe_of(self.config), **arguments)

    def _with_route(self, app: Any) -> Middleware:
        return Middleware(app, engine=self.engine, api_key=self._key)

    async def can_generate(self) -> bool:
        return not (_internals.is_paused(self) or await self.engine.is_sleeping())


class Adapter(Refitting, _internals.stock_adapter("vllm")):  # type: ignore[misc]
    """It sleeps and wakes as verl's own does."""


class WorkerExtension(_internals.stock_worker_extension()):  # type: ignore[misc]
    """Not shown the configuration, verl's leaves vLLM's quantization methods as they are."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls)
