"""What qrefit adds to verl's server and to its rollout adapter, whichever the engine."""

from collections.abc import Mapping
from typing import Any

from qrefit._errors import RecipeError
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._config import DELTA, refuse_unsupported
from qrefit.integrations.verl._stream import together
from qrefit.integrations.verl._updater import Updater


class Refittable:
    """Mixed into a server, which is a Ray actor."""

    get_server_address: Any
    set_global_steps: Any
    _key: str | None = None
    _metrics: Mapping[str, float] = {}

    def get_link_arguments(self) -> tuple[str, str | None]:
        """The URL and the key."""
        host, port = self.get_server_address()
        return f"http://{f'[{host}]' if ':' in host else host}:{port}", self._key

    async def record_update(self, step: int | None, metrics: Mapping[str, float]) -> None:
        self._metrics = metrics
        if step is not None:
            await self.set_global_steps(step)

    def get_metrics(self) -> Mapping[str, float]:
        """Of the last update."""
        return self._metrics


class Refitting:
    """Mixed into a rollout adapter, of which every rank has one. A link takes the place of the engine's own updates."""

    config: Any
    model_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        refuse_unsupported(self.config, lora_as_adapter=_internals.lora_as_adapter(self.model_config))
        self._updater: Updater | None = None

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
