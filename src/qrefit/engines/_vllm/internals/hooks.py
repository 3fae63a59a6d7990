"""Gives each engine of qrefit's its front, and leads the user's requests, pauses and sleeps through that.

The hooks are on vLLM's classes. An engine that is not qrefit's passes through them unchanged.
"""

import functools
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

import vllm
from vllm import exceptions
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from qrefit._errors import EngineBlocked
from qrefit._transaction.journal import Journal
from qrefit._transaction.supervisor import Supervisor
from qrefit.engines._vllm import LOGGER, NAME
from qrefit.engines._vllm.front import DUMMY, Front
from qrefit.engines._vllm.internals import kernels
from qrefit.engines._vllm.internals.clients import AsyncClient, SyncClient
from qrefit.engines._vllm.offline import OfflineFront
from qrefit.engines._vllm.settings import Settings
from qrefit.engines._vllm.unsupported import refuse_configuration, refuse_environment, refuse_topology

Proceed = Callable[..., Any]  # The engine's own method.

_WEIGHTS, _CACHE = "weights", "kv_cache"
_WIPING_LEVEL = 2  # At the level below, vLLM keeps the weights on the host.
_TITLE = "VLLM::"  # How the titles of vLLM's processes start.
# Besides those that have a hook. They are looked up now, and not in the middle of a sync.
_CALLED = {
    AsyncLLM: ("abort", "is_paused", "reset_prefix_cache", "reset_encoder_cache"),
    LLMEngine: ("abort_request", "collective_rpc", "is_sleeping", "reset_prefix_cache", "reset_encoder_cache"),
}
# An error of any other kind would reach the caller as an `EngineGenerateError`.
_Passed: Any = getattr(exceptions, "GracefulHTTPError", ValueError)


class _Refusal(EngineBlocked, _Passed):
    http_status = HTTPStatus.SERVICE_UNAVAILABLE

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.message = message


def _blocked_at_start(config: Any) -> str | None:
    return DUMMY if Settings.from_json(config.load_config.model_loader_extra_config).dummy else None


def _woken(asleep: set[str], tags: list[str] | None) -> set[str]:
    """The memory that a `wake_up` brings back. vLLM ignores a call that names any which is not asleep."""
    named = set(asleep if tags is None else tags) - {"scheduling"}
    return named if named <= asleep else set()


class _AsyncHooks:
    """Each method but the first takes the place of the `AsyncLLM`'s own."""

    def __init__(self, engine: Any) -> None:
        config = engine.vllm_config
        self._client = AsyncClient(engine)
        blocked, spread = _blocked_at_start(config), config.parallel_config.nnodes > 1
        self.front = Front(self._client, Journal(LOGGER, metrics=True), blocked=blocked, spread=spread)
        self._asleep: set[str] = set()

    async def add_request(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        async def enter() -> Any:
            await self._client.announce(self.front.version)
            return await proceed(*args, **kwargs)

        try:
            return await self.front.admit(enter)
        except EngineBlocked as error:
            raise _Refusal(str(error)) from None

    async def pause_generation(self, proceed: Proceed, *args: Any, **kwargs: Any) -> None:
        async def pause() -> None:
            await proceed(*args, **kwargs)
            self._client.is_stopped = True

        await self.front.between_syncs(pause)

    async def resume_generation(self, proceed: Proceed) -> None:
        async def resume() -> None:
            if self.front.blocked:  # Requests that the pause held are past the gate.
                await self._client.abort_all()
            await proceed()
            self._client.is_stopped = False

        await self.front.between_syncs(resume)

    async def sleep(self, proceed: Proceed, level: int = 1, *args: Any, **kwargs: Any) -> None:
        async def release() -> None:
            await proceed(level, *args, **kwargs)
            self._client.is_stopped = True

        if level > 0:
            await self.front.sleep(release, wipes=level >= _WIPING_LEVEL)
            self._asleep = {_WEIGHTS, _CACHE}
        else:
            await self.front.between_syncs(release)

    async def wake_up(self, proceed: Proceed, tags: list[str] | None = None) -> Any:
        woken = _woken(self._asleep, tags)

        async def wake() -> Any:
            # vLLM resumes once all is awake, and the requests that it held would then go on under wiped weights.
            if self.front.blocked and woken == self._asleep:
                await self._client.abort_all()
            result = await proceed(tags)
            self._asleep -= woken
            self._client.is_stopped = await self._client.is_paused()
            return result

        result = await self.front.between_syncs(wake)
        if _WEIGHTS in woken:
            await self.front.wake()
        return result


class _OfflineHooks:
    """Each method but the first takes the place of the `LLMEngine`'s own."""

    def __init__(self, engine: Any) -> None:
        config = engine.vllm_config
        self._client = SyncClient(engine)
        parallel = config.parallel_config
        has_executor = hasattr(engine, "model_executor")
        is_local = has_executor and parallel.distributed_executor_backend in ("uni", "external_launcher")
        supervisor = None if is_local else Supervisor(title=_TITLE, spread=parallel.nnodes > 1)
        blocked = _blocked_at_start(config)
        self.front = OfflineFront(self._client, Journal(LOGGER), blocked=blocked, supervisor=supervisor)
        self._asleep: set[str] = set()

    def add_request(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        with self.front.admitting():
            self._client.announce(self.front.version)
            return proceed(*args, **kwargs)

    def step(self, proceed: Proceed) -> Any:
        with self.front.between_syncs():
            return proceed()

    def sleep(self, proceed: Proceed, level: int = 1, *args: Any, **kwargs: Any) -> None:
        def release() -> None:
            with self.front.between_syncs():
                if level >= _WIPING_LEVEL:  # No sync starts among requests, and they cannot end without one.
                    self._client.abort_all()
                proceed(level, *args, **kwargs)

        if level > 0:
            self.front.coordinator.sleep(release, wipes=level >= _WIPING_LEVEL)
            self._asleep = {_WEIGHTS, _CACHE}
        else:
            release()

    def wake_up(self, proceed: Proceed, tags: list[str] | None = None) -> Any:
        woken = _woken(self._asleep, tags)
        with self.front.between_syncs():
            result = proceed(tags)
        self._asleep -= woken
        if _WEIGHTS in woken:
            self.front.coordinator.wake()
        return result


def _hook_construction(kind: Any, hooks: Any) -> None:
    stock = kind.__init__

    @functools.wraps(stock)
    def construct(engine: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        if is_ours := vllm_config.load_config.load_format == NAME:
            refuse_configuration(vllm_config)
            refuse_topology(vllm_config.parallel_config, front_ends=kwargs.get("client_count", 1))
        stock(engine, vllm_config, *args, **kwargs)
        if is_ours:
            engine._qrefit_hooks = hooks(engine)
            engine._qrefit_front = engine._qrefit_hooks.front

    kind.__init__ = construct


def _hook(kind: Any, name: str) -> None:
    stock = getattr(kind, name)

    def method(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if (hooks := getattr(engine, "_qrefit_hooks", None)) is None:
            return stock(engine, *args, **kwargs)
        return getattr(hooks, name)(functools.partial(stock, engine), *args, **kwargs)

    async def coroutine(engine: Any, *args: Any, **kwargs: Any) -> Any:
        return await method(engine, *args, **kwargs)

    setattr(kind, name, functools.wraps(stock)(coroutine if kind is AsyncLLM else method))


@functools.cache
def _install() -> None:
    hooked = {AsyncLLM: _AsyncHooks, LLMEngine: _OfflineHooks}
    names = {kind: [name for name in vars(hooks) if not name.startswith("_")] for kind, hooks in hooked.items()}
    for kind in hooked:
        for name in (*names[kind], *_CALLED[kind]):
            getattr(kind, name)
    for kind, hooks in hooked.items():
        _hook_construction(kind, hooks)
        for name in names[kind]:
            _hook(kind, name)


def prepare(settings: Mapping[str, Any]) -> None:
    """Call before vLLM makes the configuration of an engine of qrefit's. Raises AttributeError if it lacks a method."""
    refuse_environment(vllm.envs)
    kernels.prepare_environment(Settings.from_json(settings).recipe)
    _install()
