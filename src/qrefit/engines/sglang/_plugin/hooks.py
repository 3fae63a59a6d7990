"""The hooks. Each calls what it wraps, unchanged, unless qrefit launched the engine."""

import json
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from qrefit._errors import QrefitError
from qrefit._recipe.activations import TOKEN_SCALES
from qrefit._transport.hosts import store_address
from qrefit.engines.sglang._backends import MOE, PER_TOKEN_SWITCH
from qrefit.engines.sglang._drafts import Draft
from qrefit.engines.sglang._plugin import closed, drafts, internals, load_weights, stages
from qrefit.engines.sglang._plugin.cold_load import ColdLoad, from_disk
from qrefit.engines.sglang._plugin.front import Front, front_of
from qrefit.engines.sglang._plugin.route import add_route
from qrefit.engines.sglang._plugin.worker import Worker, collect, explain_failure, newest_worker, worker_of
from qrefit.engines.sglang._routing import Routing
from qrefit.engines.sglang._settings import LOADER, Settings, groups_hear_apart, is_ours
from qrefit.engines.sglang._target import TESTED, running_target
from qrefit.engines.sglang._unsupported import refuse_unsupported

Original = Callable[..., Any]

_cold_load: ContextVar[ColdLoad | drafts.DraftLoad | None] = ContextVar("cold_load", default=None)


def _settings(server_args: Any) -> Settings | None:
    settings = Settings.from_server_args(server_args)
    if settings is None:
        return None
    # `launch_args` saw neither what SGLang made of its arguments, nor what was added since, nor this environment.
    arguments = internals.resolved_arguments(server_args)
    refuse_unsupported(arguments, None, pauses_stages=internals.pauses_stages())
    if missing := internals.missing():
        raise QrefitError(
            f"qrefit needs {missing[0]}, which SGLang {internals.version()} lacks, or does not let it hook. "
            f"Use SGLang {' or '.join(TESTED)}."
        )
    return settings


def load_model(original: Original, runner: Any) -> None:
    if runner.is_draft_worker:
        return _load_draft(original, runner)
    if (settings := _settings(runner.server_args)) is None:
        return original(runner)
    arguments = internals.resolved_arguments(runner.server_args)
    load = ColdLoad(settings, runner.model_config)
    if load.manifest.served_recipe._rounding("expert") == TOKEN_SCALES:
        os.environ[PER_TOKEN_SWITCH] = "1"  # SGLang has no argument for it.
    draft, backend = Draft.find(load.manifest, arguments), arguments.get(MOE)
    remedy = "Give launch_args another, such as 'triton' or, for FP4, 'marlin'."
    Routing.of(load.manifest).require_right(backend, running_target(runner.device), remedy)
    try:
        _load_with(load, original, runner)
    except QrefitError:
        raise
    except (AssertionError, LookupError, RuntimeError, ValueError):
        explain_failure(runner, load)
        raise
    runner.load_config = from_disk(runner.load_config)  # Adapters are loaded under it.
    return Worker.attach(runner, load, draft)


def _load_with(load: ColdLoad | drafts.DraftLoad, original: Original, runner: Any) -> None:
    token = _cold_load.set(load)
    try:
        original(runner)
    finally:
        _cold_load.reset(token)


def _load_draft(original: Original, runner: Any) -> None:
    if not is_ours(runner.server_args):  # For a token map, SGLang may have replaced the settings by now.
        return original(runner)
    worker = newest_worker()
    load = drafts.DraftLoad(len(worker.draft_runners))
    _load_with(load, original, runner)
    return worker.add_draft(runner, load)


def choose_loader(original: Original, load_config: Any, model_config: Any = None) -> Any:
    load = _cold_load.get()
    return original(load_config, model_config) if load is None else load.loader(load_config)


def start_scheduler(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    original(scheduler, *args, **kwargs)
    if is_ours(scheduler.server_args):
        worker_of(scheduler.tp_worker.model_runner.model).learn_ahead()


def rank_message(original: Original, manager: Any, request: Any) -> Any:
    runner = manager.tp_worker.model_runner
    if request.load_format != LOADER or not is_ours(runner.server_args):
        return original(manager, request)
    trip, *steps = request.serialized_named_tensors
    apart = groups_hear_apart(runner.server_args)
    try:
        worker_of(runner.model).scheduler = internals.scheduler_of(manager)
        replies = load_weights(runner.model, steps)
    except Exception as error:  # Anything that left this function would end the server.
        replies = [{"error": f"The engine's rank failed: {type(error).__name__}: {error}"}]
    # A stage's first rank speaks for all. The first ranks of other attention groups are heard too, and say nothing.
    text, stage = collect(replies, internals.control_group(manager, apart=apart)), internals.stage_of()
    if stage and text != "[]":
        stages.leave_reply(trip.decode(), stage, text)
    place = internals.replica_of(manager), torch.distributed.get_rank()
    return internals.rank_reply(f"[{json.dumps(place)},{json.dumps(store_address())},{text}]")


def start_front(original: Original, tokenizer: Any, server_args: Any, *args: Any, **kwargs: Any) -> None:
    settings = _settings(server_args)
    original(tokenizer, server_args, *args, **kwargs)
    if settings is not None:
        front = Front(tokenizer, server_args, settings)
        if server := internals.http_server():
            add_route(server, front, server_args)
            if front.coordinator.blocked:
                internals.skip_warmup(server, tokenizer)


def relay(original: Original, tokenizer: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    front, replies = front_of(tokenizer), original(tokenizer, obj, *args, **kwargs)
    return replies if front is None else front.relay(obj, replies)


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
        "configure": drafts.configure,
        "start_scheduler": start_scheduler,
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
