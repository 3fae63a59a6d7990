"""The hooks. Each calls what it wraps, unchanged, unless qrefit launched the engine."""

import json
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from qrefit._errors import QrefitError
from qrefit._transport.hosts import store_address
from qrefit.engines.sglang._backends import MOE
from qrefit.engines.sglang._plugin import closed, internals, load_weights, stages
from qrefit.engines.sglang._plugin.cold_load import ColdLoad
from qrefit.engines.sglang._plugin.front import Front, front_of
from qrefit.engines.sglang._plugin.route import add_route
from qrefit.engines.sglang._plugin.worker import Worker, collect, explain_failure, worker_of
from qrefit.engines.sglang._routing import Routing
from qrefit.engines.sglang._settings import LOADER, Settings
from qrefit.engines.sglang._target import running_target
from qrefit.engines.sglang._unsupported import refuse_unsupported

Original = Callable[..., Any]

_cold_load: ContextVar[ColdLoad | None] = ContextVar("cold_load", default=None)


def _settings(server_args: Any) -> Settings | None:
    settings = Settings.from_server_args(server_args)
    if settings is None:
        return None
    # `launch_args` saw neither what SGLang made of its arguments, nor what was added since, nor this environment.
    refuse_unsupported(internals.resolved_arguments(server_args), old=internals.is_old())
    if dead := internals.dead_hooks():
        raise QrefitError(f"qrefit cannot hook {dead[0]} in SGLang {internals.version()}. Use SGLang 1.0.1 or 0.5.12.")
    return settings


def load_model(original: Original, runner: Any) -> None:
    settings = None if runner.is_draft_worker else _settings(runner.server_args)
    if settings is None:
        return original(runner)
    load = ColdLoad(settings, runner.model_config)
    backend = internals.resolved_arguments(runner.server_args).get(MOE)
    remedy = "Give launch_args another, such as 'triton' or, for FP4, 'marlin'."
    Routing.of(load.manifest).require_right(backend, running_target(runner.device), remedy)
    token = _cold_load.set(load)
    try:
        original(runner)
    except QrefitError:
        raise
    except (AssertionError, LookupError, RuntimeError, ValueError):
        explain_failure(runner, load)
        raise
    finally:
        _cold_load.reset(token)
    return Worker.attach(runner, load)


def choose_loader(original: Original, load_config: Any, model_config: Any = None) -> Any:
    load = _cold_load.get()
    return original(load_config, model_config) if load is None else load.loader(load_config)


def rank_message(original: Original, manager: Any, request: Any) -> Any:
    runner = manager.tp_worker.model_runner
    if request.load_format != LOADER or LOADER not in (runner.server_args.custom_weight_loader or ()):
        return original(manager, request)
    trip, *steps = request.serialized_named_tensors
    try:
        worker_of(runner.model).scheduler = internals.scheduler_of(manager)
        replies = load_weights(runner.model, steps)
    except Exception as error:  # Anything that left this function would end the server.
        replies = [{"error": f"The engine's rank failed: {type(error).__name__}: {error}"}]
    # A stage's first rank speaks for all. The first ranks of other attention groups are heard too, and say nothing.
    text, stage, store = collect(replies, manager.tp_cpu_group), internals.stage_of(), store_address()
    if stage and text != "[]":
        stages.leave_reply(trip.decode(), stage, text)
    return internals.rank_reply(f"[{internals.replica_of(manager)},{json.dumps(store)},{text}]")


def start_front(original: Original, tokenizer: Any, server_args: Any, *args: Any, **kwargs: Any) -> None:
    settings = _settings(server_args)
    original(tokenizer, server_args, *args, **kwargs)
    if settings is not None:
        front = Front(tokenizer, server_args, settings)
        if server := internals.http_server():
            add_route(server, front, server_args)
            if front.coordinator.blocked:
                internals.skip_warmup(server, tokenizer)


def relay(original: Original, tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
    front, replies = front_of(tokenizer), original(tokenizer, *args, **kwargs)
    return replies if front is None else front.relay(replies)


def _in_front(action: Callable[..., Any]) -> Original:
    """A hook on a coroutine of the tokenizer manager. `action` gets the front, the wrapped call, and its request."""

    async def hook(original: Original, tokenizer: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        def proceed() -> Any:
            return original(tokenizer, obj, *args, **kwargs)

        front = front_of(tokenizer)
        return await (proceed() if front is None else action(front, proceed, obj))

    return hook


def register_hooks() -> None:
    hooks: dict[str, Original] = {
        "load_model": load_model,
        "choose_loader": choose_loader,
        "rank_message": rank_message,
        "start_front": start_front,
        "relay": relay,
        "admit": _in_front(Front.admit),
        "user_pause": _in_front(Front.user_pause),
        "sleep": _in_front(Front.sleep),
        "wake": _in_front(Front.wake),
        **closed.HOOKS,
    }
    for name, targets in internals.targets().items():
        for target in targets:
            internals.add_hook(target, hooks[name])
