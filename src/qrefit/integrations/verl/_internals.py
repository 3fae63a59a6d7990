"""verl 0.9.1's private names, and what it expects of the engines. A release that moves one breaks only this file.

Every verl process imports this, so it imports nothing heavy until a job asks for qrefit.
"""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import importlib
import importlib.metadata
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from qrefit._errors import QrefitError, RecipeError
from qrefit.integrations.verl._imports import watch

VERSION = "0.9.1"
BACKEND = "qrefit"  # As a value of `rollout.checkpoint_engine.backend`.
_ROLLOUT = "verl.workers.rollout"
_ENGINE = "sglang.srt.entrypoints.engine"


class _Stock(NamedTuple):
    """verl's own parts for one engine."""

    adapter: str  # The module.
    server: str  # The module, of the server and the replica.
    server_class: str
    replica_class: str
    formats: tuple[str, ...]  # The values of `rollout.quantization` that it takes.


_STOCK = {
    "sglang": _Stock(
        f"{_ROLLOUT}.sglang_rollout.sglang_rollout",
        f"{_ROLLOUT}.sglang_rollout.async_sglang_server",
        "SGLangHttpServer",
        "SGLangReplica",
        ("fp8",),
    ),
    "vllm": _Stock(
        f"{_ROLLOUT}.vllm_rollout.vllm_rollout",
        f"{_ROLLOUT}.vllm_rollout.vllm_async_server",
        "vLLMHttpServer",
        "vLLMReplica",
        ("fp8", "torchao", "ascend"),
    ),
}

_replaced: dict[str, Any] = {}
_ours: dict[str, str] = {}
_failures: list[str] = []
_unlogged: dict[str, float] = {}


def asks_for_qrefit(rollout: Any) -> bool:
    """Whether `quantization` has a value that verl itself refuses. A plain `fp8` stays verl's own."""
    if (engine := rollout.get("name")) not in _STOCK:
        return False
    qat, is_name = rollout.get("qat") or {}, isinstance(rollout.get("quantization"), str)
    if engine == "vllm" and is_name and qat.get("enable") and qat.get("quantization_config_path"):
        return False  # verl's own QAT, under which it never reads `quantization`.
    if rollout.get("quantization") in (None, *_STOCK[engine].formats):
        if "qrefit" in (rollout.get("custom") or {}):
            unused = (
                "rollout.custom.qrefit is set, but rollout.quantization leaves the rollout to verl. "
                "Write it as a block, such as {linear: fp8, moe: fp8}, or remove rollout.custom.qrefit."
            )
            if engine == "sglang":
                raise RecipeError(unused)
            warnings.warn(unused, stacklevel=1)  # Such jobs run with earlier releases, which left vLLM alone.
        return False
    if _failures:
        raise QrefitError(f"qrefit cannot extend this verl: {_failures[0]}. Use verl {VERSION}.")
    if (version := importlib.import_module("verl").__version__) != VERSION:
        warnings.warn(f"qrefit was tested with verl {VERSION}, and this is {version}.", stacklevel=1)
    return True


def is_new_sglang() -> bool:
    return not importlib.metadata.version("sglang").startswith("0.")


# Where verl is extended.


def install(**parts: str) -> None:
    """Each argument names one of qrefit's parts for `resolve_name`. It is imported once a job asks for qrefit."""
    _ours.update(parts)
    after: dict[str, Callable[..., None]] = {
        f"{_ROLLOUT}.base": _register_adapter,
        **{stock.server: functools.partial(_extend_replica, engine) for engine, stock in _STOCK.items()},
        "verl.checkpoint_engine.base": _extend_checkpoint_engines,
        "verl.utils.tracking": _extend_tracking,
        "verl.workers.engine_workers": _extend_worker,
    }
    before = {_STOCK["sglang"].adapter: _deferring(_alias_moved_names)}
    watch(before, {name: _deferring(step) for name, step in after.items()})


def _our(part: str) -> Any:
    return pkgutil.resolve_name(_ours[part])


def _deferring(step: Callable[..., None]) -> Callable[..., None]:
    """A failure here must end only a job that asks for qrefit."""

    def guarded(*args: Any) -> None:
        try:
            step(*args)
        except Exception as error:
            _failures.append(f"{type(error).__name__}: {error}")

    return guarded


def _register_adapter(base: Any) -> None:
    for engine in _STOCK:
        _replaced[engine] = ":".join(base._ROLLOUT_REGISTRY[engine, "async"].rsplit(".", 1))
        base._ROLLOUT_REGISTRY[engine, "async"] = f"{__name__}.make_adapter"


def make_adapter(config: Any, *args: Any, **kwargs: Any) -> Any:
    engine = config.get("name")
    make = _our(engine).Adapter if asks_for_qrefit(config) else pkgutil.resolve_name(_replaced[engine])
    return make(config, *args, **kwargs)


def _extend_replica(engine: str, module: Any) -> None:
    """The replica of separate prefill and decode servers derives from this one."""
    replica_class = getattr(module, _STOCK[engine].replica_class)
    stock = replica_class.__init__

    @functools.wraps(stock)
    def __init__(replica: Any, *args: Any, **kwargs: Any) -> None:
        stock(replica, *args, **kwargs)
        if asks_for_qrefit(replica.config):
            replica.server_class = module.ray.remote(_our(engine).Server)

    replica_class.__init__ = __init__


def _extend_worker(workers: Any) -> None:
    """Only this class sees both the rollout's and the actor's configuration."""
    worker_class = workers.ActorRolloutRefWorker
    stock = worker_class.__init__

    @functools.wraps(stock)
    def __init__(worker: Any, *args: Any, **kwargs: Any) -> None:
        stock(worker, *args, **kwargs)
        if asks_for_qrefit(worker.config.get("rollout") or {}):
            worker.actor_worker_cls = _our("with_actor")(worker.actor_worker_cls, worker.config)

    worker_class.__init__ = __init__


def _extend_checkpoint_engines(base: Any) -> None:
    """verl's manager leads each update from the trainer's own process."""

    class Lazy:
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return _our("checkpoint_engine")(*args, **kwargs)

        build_topology = staticmethod(lambda *args: _our("checkpoint_engine").build_topology(*args))

    stock = base.CheckpointEngineManager.update_weights.__wrapped__

    @functools.wraps(stock)
    async def update_weights(manager: Any, *args: Any, **kwargs: Any) -> Any:
        replicas = [_fronts(replica) for replica in manager.replicas if asks_for_qrefit(replica.config)]
        if manager.backend == BACKEND:
            await _on_actor(manager, "set_replicas", replicas)
        result = await stock(manager, *args, **kwargs)
        if replicas:
            await _conclude_update(manager, [server for replica in replicas for server in replica])
        return result

    base.CheckpointEngineRegistry.register(BACKEND)(Lazy)
    base.CheckpointEngineManager.update_weights = base.auto_await(update_weights)
    # The only way in which verl's manager can call into a rank of the actor.
    base.CheckpointEngine.run_due_check = staticmethod(lambda backend: _our("run_due_check")(backend))


def _fronts(replica: Any) -> list[Any]:
    """The servers that take requests. Of one engine on several nodes, that is the first."""
    return list(replica.servers if replica.config.disaggregation.enabled else replica.servers[:1])


async def _on_actor(manager: Any, method: str, argument: Any) -> list[Any]:
    ranks = manager.actor_wg.world_size
    return await asyncio.gather(*manager.actor_wg.execute_checkpoint_engine([method] * ranks, [argument] * ranks))


async def _conclude_update(manager: Any, servers: list[Any]) -> None:
    metrics = await asyncio.gather(*(server.get_metrics.remote() for server in servers))
    if all(await asyncio.gather(*(server.can_generate.remote() for server in servers))):
        metrics += await _on_actor(manager, "run_due_check", manager.backend)
    for key in {key for each in metrics for key in each}:
        _unlogged[f"qrefit/{key}"] = max(each[key] for each in metrics if key in each)


def _extend_tracking(tracking: Any) -> None:
    """Most of verl's trainers drop what an update returns, so its metrics join those that are logged next."""
    stock = tracking.Tracking.log

    @functools.wraps(stock)
    def log(tracker: Any, data: Any, *args: Any, **kwargs: Any) -> None:
        if _unlogged:
            data = {**data, **_unlogged}
            _unlogged.clear()
        stock(tracker, data, *args, **kwargs)

    tracking.Tracking.log = log


def _alias_moved_names() -> None:
    if not is_new_sglang():
        return
    # verl is about to replace this with a copy of an older release's.
    _replaced["environment"] = importlib.import_module(_ENGINE)._set_envs_and_config
    moved = importlib.import_module("sglang.srt.entrypoints.server_utils").set_prometheus_multiproc_dir
    vars(importlib.import_module("sglang.srt.utils")).setdefault("set_prometheus_multiproc_dir", moved)


# In the server's actor.


def stock_server(engine: str) -> Any:
    return getattr(importlib.import_module(_STOCK[engine].server), _STOCK[engine].server_class)


def stock_worker_extension() -> Any:
    return importlib.import_module(f"{_ROLLOUT}.vllm_rollout.utils").vLLMColocateWorkerExtension


def _changed(config: Any, **fields: Any) -> Any:
    """verl's configuration objects are frozen, and some do work when they are constructed."""
    config = copy.copy(config)
    vars(config).update(fields)
    return config


@contextlib.contextmanager
def launching_sglang(server: Any, revise: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
    """Within this, verl's `launch_server` sees no `quantization`, and its finished arguments go through `revise`."""
    module: Any = importlib.import_module(_STOCK["sglang"].server)
    config, server_args, set_environment = server.config, module.ServerArgs, module._set_envs_and_config

    # verl looks for this field with `dataclasses.fields`, and 1.0.1's ServerArgs is no dataclass.
    @dataclasses.dataclass
    class Arguments:
        enable_weights_cpu_backup: bool

        def __new__(cls, **arguments: Any) -> Any:
            return server_args(**revise(arguments))

    def set_both_environments(arguments: Any) -> None:
        _replaced["environment"](arguments)
        set_environment(arguments)

    server.config, module.ServerArgs = _changed(config, quantization=None), Arguments
    if is_new_sglang():
        module._set_envs_and_config = set_both_environments
        # 1.0.1 has moved this, and adds the middleware itself.
        vars(importlib.import_module("sglang.srt.utils.common")).setdefault("add_prometheus_middleware", lambda _: None)
    try:
        yield
    finally:
        server.config, module.ServerArgs, module._set_envs_and_config = config, server_args, set_environment


@contextlib.contextmanager
def launching_vllm(
    server: Any, revise: Callable[[dict[str, Any]], dict[str, Any]], extension: str, wrap: Callable[[Any], Any]
) -> Iterator[None]:
    """Within this, verl quantizes nothing, its arguments go through `revise`, and its app through `wrap`."""
    module: Any = importlib.import_module(_STOCK["vllm"].server)
    command_line, serve = module.build_cli_args_from_config, module.run_uvicorn

    def revised_command_line(arguments: dict[str, Any]) -> Any:
        return command_line(revise(arguments) | {"model": None})  # verl has put the model first.

    def serve_wrapped(app: Any, *args: Any, **kwargs: Any) -> Any:
        return serve(wrap(app), *args, **kwargs)

    server._apply_quantization, server._get_worker_extension_cls = lambda: (None, {}), lambda: extension
    module.build_cli_args_from_config, module.run_uvicorn = revised_command_line, serve_wrapped
    try:
        yield
    finally:
        module.build_cli_args_from_config, module.run_uvicorn = command_line, serve


def is_paused(server: Any) -> bool:
    return bool(server._submission_paused if server.config.name == "vllm" else server.tokenizer_manager.is_pause)


def given_key(arguments: dict[str, Any]) -> str | None:
    """The key that SGLang would ask of an administrator."""
    inherited = os.environ.get("SGLANG_ADMIN_API_KEY") if is_new_sglang() else None
    return arguments.get("admin_api_key") or inherited or arguments.get("api_key")


# In a trainer's rank, or a checkpoint engine's.


def stock_adapter(engine: str) -> Any:
    return importlib.import_module(_STOCK[engine].adapter).ServerAdapter


def lora_as_adapter(model_config: Any) -> bool:
    return bool(importlib.import_module(f"{_ROLLOUT}.sglang_rollout.utils").lora_served_as_adapter(model_config))


def lora_name() -> str:
    return str(importlib.import_module(f"{_ROLLOUT}.sglang_rollout.utils").SGLANG_LORA_NAME)


def led_servers(adapter: Any) -> list[Any]:
    """The actors of the servers that this rank leads. verl's own way there builds a client that 1.0.1 breaks."""
    if adapter.rollout_rank != 0:
        return []
    prefix, replica, apart = f"{adapter.config.name}_server", adapter.replica_rank, adapter.config.disaggregation
    decoders = (f"{prefix}_decode_{replica}_{n}" for n in range(apart.decode_replicas if apart.enabled else 0))
    return [importlib.import_module("ray").get_actor(name) for name in (f"{prefix}_{replica}_0", *decoders)]


def why_gathered(engine: Any) -> str | None:
    """What keeps a link from reading this training engine's shards."""
    config = engine.engine_config
    if config.strategy not in ("fsdp2", "megatron"):
        return f"The actor's strategy is {config.strategy}, and only fsdp2's and megatron's shards can be read."
    if config.strategy == "fsdp2" and config.offload_policy:
        return "With offload_policy the shards lie on the host."
    if lora_as_adapter(engine.model_config):
        return "LoRA is served as an adapter, so the base is sent only once."
    return None


def computes_in_float16(engine: Any) -> bool:
    """Of an FSDP engine."""
    return str((engine.engine_config.mixed_precision or {}).get("param_dtype")) in ("16", "fp16", "float16")


def why_unchecked(engine: Any, rollout: Any, *, insisted: bool) -> str | None:
    """What keeps `Link.check` from running the actor."""
    if engine.engine_config.strategy == "megatron":
        return "A check runs only transformers models. Use `qrefit check` on a checkpoint."
    patched = any(getattr(each.forward, "__module__", "").startswith("verl.") for each in engine.module.modules())
    if patched or engine.ulysses_sequence_parallel_size > 1:
        return "verl has changed the model's forward pass, as for images, fused kernels or sequence parallelism."
    if computes_in_float16(engine) != (rollout.get("dtype") == "float16"):
        return "Only one of the actor and the rollout is in float16, so they round the master weights differently."
    if rollout.disaggregation.enabled:
        return "A check cannot run on separate prefill and decode servers."
    if engine.is_param_offload_enabled and not insisted:
        return (
            "The offloaded actor might not fit beside the KV cache. If it does, set rollout.custom.qrefit.check=true."
        )
    return None


def move_parameters(engine: Any, *, to_device: bool) -> None:
    device = importlib.import_module("verl.utils.device").get_device_name() if to_device else "cpu"
    engine.to(device, model=True, optimizer=False, grad=False)


def without_stock_qat(training: Any) -> Any:
    """A `TrainingWorkerConfig` under which verl neither replaces layers nor quantizes its stream."""
    engine = training.engine_config
    if engine.get("qat") is None:
        return training
    return _changed(training, engine_config=_changed(engine, qat=_changed(engine.qat, enable=False)))


def surround_reference(engine: Any, around: Callable[[Any], contextlib.AbstractContextManager[None]]) -> None:
    """With LoRA, the reference policy is the actor without its adapter. `around` gets the model for each such pass."""
    disable_adapter = engine.disable_adapter

    @contextlib.contextmanager
    def as_reference() -> Iterator[None]:
        with around(engine.module), disable_adapter():
            yield

    engine.disable_adapter = as_reference


def extend_engine(engine: Any, prepare: Callable[[Any], None], weights: Callable[..., Any]) -> Any:
    """`prepare` gets each model that the engine builds. `weights` replaces its export, which is returned."""
    initialize, get_weights = engine.initialize, engine.get_per_tensor_param
    shard = getattr(engine, "_build_fsdp_module", None) if engine.engine_config.strategy == "fsdp" else None

    def prepare_and_shard(module: Any) -> Any:
        assert shard is not None
        prepare(module)
        return shard(module)

    def initialize_and_prepare() -> None:
        initialize()
        prepare(engine.module)

    engine.get_per_tensor_param = weights
    if shard is None:
        engine.initialize = initialize_and_prepare
    else:  # FSDP1 flattens the parameters, after which no layer can be found.
        engine._build_fsdp_module = prepare_and_shard
    return get_weights
