"""verl 0.9.1's private names, and what it expects of SGLang. A release that moves one breaks only this file.

Every verl process imports this, so it imports nothing heavy until a job asks for qrefit.
"""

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
from typing import Any

from qrefit._errors import QrefitError, RecipeError
from qrefit.integrations.verl._imports import watch

VERSION = "0.9.1"
_ROLLOUT = "verl.workers.rollout"
_ADAPTER = f"{_ROLLOUT}.sglang_rollout.sglang_rollout"
_SERVER = f"{_ROLLOUT}.sglang_rollout.async_sglang_server"
_ENGINE = "sglang.srt.entrypoints.engine"

_replaced: dict[str, Any] = {}
_ours: dict[str, str] = {}
_failures: list[str] = []


def asks_for_qrefit(rollout: Any) -> bool:
    """Whether `quantization` has a value that verl itself refuses. A plain `fp8` stays verl's own."""
    if rollout.get("name") != "sglang":
        return False
    if rollout.get("quantization") in (None, "fp8"):
        if "qrefit" in (rollout.get("custom") or {}):
            raise RecipeError(
                "rollout.custom.qrefit is set, but rollout.quantization leaves the rollout to verl. "
                "Write it as a block, such as {linear: fp8, moe: fp8}, or remove rollout.custom.qrefit."
            )
        return False
    if _failures:
        raise QrefitError(f"qrefit cannot extend this verl: {_failures[0]}. Use verl {VERSION}.")
    if (version := importlib.import_module("verl").__version__) != VERSION:
        warnings.warn(f"qrefit was tested with verl {VERSION}, and this is {version}.", stacklevel=1)
    return True


def is_new_sglang() -> bool:
    return not importlib.metadata.version("sglang").startswith("0.")


# Where verl is extended.


def install(*, adapter: str, server: str, with_qat: str) -> None:
    """Each argument names one of qrefit's parts as `module:name`. It is imported once a job asks for qrefit."""
    _ours.update(adapter=adapter, server=server, with_qat=with_qat)
    after = {
        f"{_ROLLOUT}.base": _register_adapter,
        f"{_ROLLOUT}.replica": _register_replica,
        "verl.workers.engine_workers": _extend_worker,
    }
    watch({_ADAPTER: _deferring(_alias_moved_names)}, {name: _deferring(step) for name, step in after.items()})


def _deferring(step: Callable[..., None]) -> Callable[..., None]:
    """A failure here must end only a job that asks for qrefit."""

    def guarded(*args: Any) -> None:
        try:
            step(*args)
        except Exception as error:
            _failures.append(f"{type(error).__name__}: {error}")

    return guarded


def _register_adapter(base: Any) -> None:
    _replaced["adapter"] = base._ROLLOUT_REGISTRY["sglang", "async"]
    base._ROLLOUT_REGISTRY["sglang", "async"] = f"{__name__}.make_adapter"


def make_adapter(config: Any, *args: Any, **kwargs: Any) -> Any:
    if not asks_for_qrefit(config):
        return pkgutil.resolve_name(":".join(_replaced["adapter"].rsplit(".", 1)))(config, *args, **kwargs)
    return pkgutil.resolve_name(_ours["adapter"])(config, *args, **kwargs)


def _register_replica(replica: Any) -> None:
    registry = replica.RolloutReplicaRegistry
    load = registry._registry["sglang"]
    registry.register("sglang", lambda: functools.partial(_make_replica, load()))


def _make_replica(stock: Any, *args: Any, **kwargs: Any) -> Any:
    replica = stock(*args, **kwargs)
    if asks_for_qrefit(replica.config):
        import ray

        replica.server_class = ray.remote(pkgutil.resolve_name(_ours["server"]))
    return replica


def _extend_worker(workers: Any) -> None:
    """Only this class sees both the rollout's and the actor's configuration."""
    worker_class = workers.ActorRolloutRefWorker
    stock = worker_class.__init__

    @functools.wraps(stock)
    def __init__(worker: Any, *args: Any, **kwargs: Any) -> None:
        stock(worker, *args, **kwargs)
        if asks_for_qrefit(worker.config.get("rollout") or {}):
            with_qat = pkgutil.resolve_name(_ours["with_qat"])
            worker.actor_worker_cls = with_qat(worker.actor_worker_cls, worker.config)

    worker_class.__init__ = __init__


def _alias_moved_names() -> None:
    if not is_new_sglang():
        return
    # verl is about to replace this with a copy of an older release's.
    _replaced["environment"] = importlib.import_module(_ENGINE)._set_envs_and_config
    moved = importlib.import_module("sglang.srt.entrypoints.server_utils").set_prometheus_multiproc_dir
    vars(importlib.import_module("sglang.srt.utils")).setdefault("set_prometheus_multiproc_dir", moved)


# In the server's actor.


def stock_server() -> Any:
    return importlib.import_module(_SERVER).SGLangHttpServer


def _changed(config: Any, **fields: Any) -> Any:
    """verl's configuration objects are frozen, and some do work when they are constructed."""
    config = copy.copy(config)
    vars(config).update(fields)
    return config


@contextlib.contextmanager
def launching(server: Any, revise: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
    """Within this, verl's `launch_server` sees no `quantization`, and its finished arguments go through `revise`."""
    module: Any = importlib.import_module(_SERVER)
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


def given_key(arguments: dict[str, Any]) -> str | None:
    """The key that SGLang would ask of an administrator."""
    inherited = os.environ.get("SGLANG_ADMIN_API_KEY") if is_new_sglang() else None
    return arguments.get("admin_api_key") or inherited or arguments.get("api_key")


# In a trainer's rank, or a checkpoint engine's.


def stock_adapter() -> Any:
    return importlib.import_module(_ADAPTER).ServerAdapter


def lora_as_adapter(model_config: Any) -> bool:
    return bool(importlib.import_module(f"{_ROLLOUT}.sglang_rollout.utils").lora_served_as_adapter(model_config))


def led_server(adapter: Any) -> Any:
    """The actor of the server that this rank leads, or None. verl's own way there builds a client that 1.0.1 breaks."""
    if adapter.rollout_rank != 0:
        return None
    return importlib.import_module("ray").get_actor(f"sglang_server_{adapter.replica_rank}_0")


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


def extend_engine(engine: Any, prepare: Callable[[Any], None], revise: Callable[[Any, Any], Any]) -> None:
    """`prepare` gets each model that the engine builds. `revise` gets the model and each stream of its weights."""
    initialize, get_weights = engine.initialize, engine.get_per_tensor_param
    shard = getattr(engine, "_build_fsdp_module", None) if engine.engine_config.strategy == "fsdp" else None

    def prepare_and_shard(module: Any) -> Any:
        assert shard is not None
        prepare(module)
        return shard(module)

    def initialize_and_prepare() -> None:
        initialize()
        prepare(engine.module)

    def get_revised_weights(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        weights, adapter = get_weights(*args, **kwargs)
        return revise(engine.module, weights), adapter

    engine.get_per_tensor_param = get_revised_weights
    if shard is None:
        engine.initialize = initialize_and_prepare
    else:  # FSDP1 flattens the parameters, after which no layer can be found.
        engine._build_fsdp_module = prepare_and_shard
