"""Takes the actor's weights to the servers. Every rank has an `Updater`, and its calls are collective."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch.distributed as dist

from qrefit._check import CheckFailed
from qrefit._connect import connect
from qrefit._errors import QrefitError, RecipeError, SyncError
from qrefit._link import Link
from qrefit._qat import megatron
from qrefit._recipe import Recipe
from qrefit._weights.lora import alpha_of
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._actor import Actor, Weights
from qrefit.integrations.verl._config import link_options, recipe_of, wants_check
from qrefit.integrations.verl._stream import Blocking, finish, in_thread, together

logger = logging.getLogger("qrefit.verl")

T = TypeVar("T")
Metrics = dict[str, float]

# By checkpoint backend. A check has to wait until verl lets the servers generate again.
_due_checks: dict[str, Callable[[], Metrics]] = {}


def run_due_check(backend: str) -> Metrics:
    return _due_checks.pop(backend, dict)()


def _warn_on_first_rank(text: str) -> None:
    if dist.get_rank() == 0:
        logger.warning(text)


class Updater:
    """Refits a job's servers. `servers` are the Ray actors of those that this rank leads, which may be none."""

    def __init__(self, rollout: Any, backend: str, servers: Sequence[Any]) -> None:
        self._rollout, self._backend, self._servers = rollout, backend, servers
        self._recipe, self._options = recipe_of(rollout), link_options(rollout)
        self._addresses: list[tuple[str, str | None]] | None = None
        self._plain: Link | None = None
        self._sharded: Link | None = None
        self._has_gathered = False

    async def update(self, weights: Any, step: int | None, adapter: Any = None) -> None:
        """With `adapter`, PEFT's settings, `weights` are only that adapter's."""
        if self._addresses is None:
            await together(self._locate())
        stream = Blocking(weights)
        if adapter:
            metrics = await in_thread(lambda: self._send_adapter(stream, adapter))
        else:
            actor = weights.actor if isinstance(weights, Weights) else None
            metrics = await in_thread(lambda: self._send(actor, stream, step))
        await together(asyncio.gather(*(server.record_update.remote(step, metrics) for server in self._servers)))

    async def _locate(self) -> None:
        self._addresses = [await server.get_link_arguments.remote() for server in self._servers]

    def _connect(self, **options: Any) -> Link:
        addresses = self._addresses or []
        url, key = addresses[0] if addresses else (None, None)
        with ExitStack() as unless_connected:
            link = unless_connected.enter_context(connect(url, self._recipe, api_key=key, **options))

            def add_others() -> None:  # Each server has a key of its own.
                for url, key in addresses[1:]:
                    link.add(url, api_key=key)

            if "group" in options:
                finish(add_others)
            else:
                add_others()
            unless_connected.pop_all()
        return link

    def _lead(self, call: Callable[[Link], T], stream: Iterable[Any]) -> T | None:
        """Makes the call on the ranks that have servers, while all read the stream."""

        def lead() -> T | None:
            if not self._addresses:
                return None
            if self._plain is None:
                self._plain = self._connect(**self._options)
                self._warn_of_other_activations(self._plain.recipe)
            link = self._plain
            try:
                return call(link)
            finally:
                link._free_buffers()  # The KV cache is about to come back, and then the trainer needs the memory.

        return finish(lead, stream)

    def _warn_of_other_activations(self, served: Recipe) -> None:
        """A link that gets only a stream cannot see the actor's QAT."""
        if served.activations != self._recipe.activations:
            spelled = str(served.activations).lower().replace("'", "")
            logger.warning(
                "QAT would round activations otherwise than the server's kernels do. "
                f"If you use it, add `activations: {spelled}` to rollout.quantization."
            )

    def _send_adapter(self, stream: Iterable[Any], adapter: Any) -> Metrics:
        started = time.perf_counter()
        name, alpha = _internals.lora_name(), alpha_of({"peft_type": "lora", **adapter}, "The actor")
        self._lead(lambda link: link.sync_lora(dict(stream), name, alpha=alpha), stream)
        return {"sync_seconds": time.perf_counter() - started}

    def _send(self, actor: Actor | None, stream: Iterable[Any], step: int | None) -> Metrics:
        if actor is not None and actor.why_gathered is None:
            if self._sharded is not None:
                return self._send_shards(actor, self._sharded, step)
            try:
                return self._begin_with_shards(actor, step)
            except QrefitError as error:
                actor.why_gathered = str(error)
        if not self._has_gathered:
            reason = actor.why_gathered if actor else "Only checkpoint_engine.backend=qrefit sends shards."
            if wants_check(self._rollout):
                raise RecipeError(f"rollout.custom.qrefit.check needs the actor's shards. {reason}")
            self._has_gathered = True
            _warn_on_first_rank(
                f"qrefit takes the weights gathered, which is slower, and does not check the rollout. {reason}"
            )
        report = self._lead(lambda link: link.sync(stream, version=step), stream)
        if report is None:
            return {}
        logger.info("%s", report)
        return report._metrics() | {"gathered": 1}

    def _send_shards(self, actor: Actor, link: Link, step: int | None) -> Metrics:
        try:
            with actor.on_device() as model:
                report = link.sync(model, version=step)
        finally:
            link._free_buffers()
        if self._servers:
            logger.info("%s", report)
        return report._metrics() | {"gathered": 0}

    def _begin_with_shards(self, actor: Actor, step: int | None) -> Metrics:
        """The first update. It raises on all ranks if they hold anything that only verl's stream can express."""
        with ExitStack() as unless_sent:
            link = unless_sent.enter_context(self._connect(group=dist.group.WORLD, **self._options))
            finish(lambda: actor.follow(link.recipe))
            metrics = self._send_shards(actor, link, step)
            if megatron.is_megatron(actor.engine.module):
                self._compare_with_bridge(actor)
            unless_sent.pop_all()
        self._sharded = link
        _due_checks[self._backend] = lambda: self._check(actor, link)
        return metrics

    def _compare_with_bridge(self, actor: Actor) -> None:
        """qrefit and verl's bridge each have their own reading of Megatron's shards."""
        stream = Blocking(actor.gathered()[0])

        def compare() -> None:
            if self._addresses:
                with self._connect(**self._options | {"staged": False, "delta": False}) as link:
                    if differing := link.verify(stream):
                        raise SyncError(f"verl's bridge gives {differing[0]} other values than Megatron's shards do.")

        finish(compare, stream)

    def _check(self, actor: Actor, link: Link) -> Metrics:
        wanted = wants_check(self._rollout)
        if wanted is False:
            return {}
        try:
            if reason := _internals.why_unchecked(actor.engine, self._rollout, insisted=bool(wanted)):
                raise QrefitError(reason)
            with actor.on_device() as model:
                return {"check_k3": link.check(model).k3}
        except QrefitError as error:
            if wanted or isinstance(error, CheckFailed):
                raise
            _warn_on_first_rank(f"qrefit has not checked that the rollout computes the actor's model. {error}")
            return {}

    def close(self) -> None:
        _due_checks.pop(self._backend, None)
        for link in filter(None, (self._plain, self._sharded)):
            link.close()
