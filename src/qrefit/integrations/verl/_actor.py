"""verl's training engine: its QAT, and its weights as shards or as verl's gathered stream."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qrefit._qat import enable_qat, megatron
from qrefit._qat.switch import suspended, transformers_model
from qrefit._recipe import Recipe
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._config import actors_recipe
from qrefit.integrations.verl._scales import with_agreed_scales

Pair = tuple[str, torch.Tensor]


class Actor:
    """One rank of the policy that verl trains."""

    def __init__(self, engine: Any, rollout: Any, recipe: Recipe) -> None:
        self.engine, self.rollout, self._recipe = engine, rollout, recipe
        self._serves_adapter = _internals.lora_as_adapter(engine.model_config)
        self.why_gathered = _internals.why_gathered(engine)  # None while a link can read its shards.
        self._gather = _internals.extend_engine(engine, functools.partial(self._prepare, recipe), self._weights)
        if recipe._qat is not None:
            _internals.surround_reference(engine, suspended)

    def _prepare(self, recipe: Recipe, model: Any) -> None:
        if self._recipe._qat is None:
            return
        if megatron.is_megatron(model):
            enable_qat(model, recipe, config=self.engine.model_config.local_path)
            return
        # verl's masters are float32, so its model does not say what they are rounded to first.
        config = transformers_model(model, recipe).config
        stated = config.dtype
        if _internals.computes_in_float16(self.engine) and self.rollout.get("dtype") == "float16":
            config.dtype = torch.float16
        try:
            enable_qat(model, recipe, merge_lora=not self._serves_adapter)
        finally:
            config.dtype = stated

    def follow(self, served: Recipe) -> None:
        """Has QAT take on what only the engine knew: how its kernels round, and which layers it keeps wide."""
        self._prepare(served, self.engine.module)

    def _weights(self, **options: Any) -> tuple["Weights", Any]:
        if self.why_gathered is None:
            return Weights(self, lambda: self.gathered(**options)[0]), None
        stream, adapter = self.gathered(**options)
        return Weights(self, lambda: stream), adapter

    def gathered(self, **options: Any) -> tuple[Iterator[Pair], Any]:
        """verl's own stream, and its adapter's settings. Making it and reading each item are collective calls."""
        stream, adapter = self._gather(**options)
        if not (adapter and options.get("base_sync_done")):  # With an adapter alone, the engine gets no new scales.
            stream = with_agreed_scales(self.engine.module, stream)
        return iter(stream), adapter

    @contextlib.contextmanager
    def on_device(self) -> Iterator[Any]:
        """Gives the model. Shards that verl has offloaded would be quantized by the CPU."""
        if not self.engine.is_param_offload_enabled:
            yield self.engine.module
            return
        _internals.move_parameters(self.engine, to_device=True)
        try:
            yield self.engine.module
        finally:
            _internals.move_parameters(self.engine, to_device=False)


class Weights(Iterator[Pair]):
    """What verl hands from its engine to the rollout. It gathers nothing until it is read."""

    def __init__(self, actor: Actor, start: Callable[[], Iterator[Pair]]) -> None:
        self.actor, self._stream = actor, functools.cache(start)

    def __next__(self) -> Pair:
        return next(self._stream())


def with_actor(make_worker: Callable[..., Any], actor_rollout_ref: Any) -> Callable[..., Any]:
    """What builds the actor's training worker. The reference model and the critic stay in full precision."""
    recipe = actors_recipe(actor_rollout_ref.rollout, actor_rollout_ref.actor)

    def make(config: Any) -> Any:
        worker = make_worker(config=config if recipe._qat is None else _internals.without_stock_qat(config))
        Actor(worker.engine, actor_rollout_ref.rollout, recipe)
        return worker

    return make
