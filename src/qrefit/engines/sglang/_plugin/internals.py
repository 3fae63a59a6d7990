"""SGLang's private names, for 0.5.12 and 1.0.1. A release that moves one breaks only this file."""

import contextlib
import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from qrefit.engines.sglang._settings import LOADER

_SRT = "sglang.srt"
_TOKENIZER = f"{_SRT}.managers.tokenizer_manager.TokenizerManager"
_CONTROL = f"{_SRT}.managers.tokenizer_control_mixin.TokenizerControlMixin"
# The weight checker's actions that write nothing.
READING_CHECKS = ("snapshot", "compare", "checksum", "raw_checksum")


def _module(name: str) -> Any:
    return importlib.import_module(f"{_SRT}.{name}")


@functools.cache
def version() -> str:
    return str(importlib.import_module("sglang").__version__)


def is_old() -> bool:
    return version().startswith("0.")


def targets() -> dict[str, list[str]]:
    """For each hook, what it wraps."""
    manager = (
        "scheduler_update_weights_mixin.SchedulerUpdateWeightsMixin"
        if is_old()
        else "scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    )
    routes = [f"update_weights_from_{source}" for source in ("tensor", "distributed", "ipc")]
    return {
        "load_model": [f"{_SRT}.model_executor.model_runner.ModelRunner.load_model"],
        "choose_loader": [f"{_SRT}.model_loader.loader.get_model_loader"],
        "rank_message": [f"{_SRT}.managers.{manager}.update_weights_from_tensor"],
        "start_front": [f"{_TOKENIZER}.__init__"],
        "relay": [f"{_TOKENIZER}.generate_request"],
        # The first thing that a request does once it holds the reader lock.
        "admit": [f"{_TOKENIZER}._validate_and_resolve_lora"],
        "user_pause": [f"{_TOKENIZER}.pause_generation", f"{_TOKENIZER}.continue_generation"],
        "sleep": [f"{_CONTROL}.release_memory_occupation"],
        "wake": [f"{_CONTROL}.resume_memory_occupation"],
        "stock_update": [f"{_CONTROL}.{name}" for name in routes + ([] if is_old() else ["begin_weight_update"])],
        "check_weights": [f"{_CONTROL}.check_weights"],
        "attach_storage": [f"{_CONTROL}.attach_hicache_storage"],
        "stock_reload": [f"{_TOKENIZER}.update_weights_from_disk"],
    }


def add_hook(target: str, hook: Callable[..., Any]) -> None:
    registry = _module("plugins.hook_registry")
    registry.HookRegistry.register(target, hook, registry.HookType.AROUND)


def dead_hooks() -> list[str]:
    """SGLang only logs a hook that it could not apply, and starts without it."""

    def is_wrapped(target: str) -> bool:
        owner, _, name = target.rpartition(".")
        with contextlib.suppress(AttributeError, ImportError):
            return target in applied and hasattr(getattr(pkgutil.resolve_name(owner), name), "__wrapped__")
        return False

    applied = _module("plugins.hook_registry").HookRegistry._patched
    return [target for each in targets().values() for target in each if not is_wrapped(target)]


def resolved_arguments(server_args: Any) -> dict[str, Any]:
    """What the engine goes by. 1.0.1 keeps that apart from what it was given."""
    return dict(vars(server_args) if is_old() else server_args.resolved_dict())


# In a scheduler's process.


def default_loader() -> Any:
    return _module("model_loader.loader").DefaultModelLoader


def checkpoint_folder(loader: Any, model_config: Any) -> str:
    return str(loader._prepare_weights(model_config.model_path, model_config.revision, False)[0])


@contextlib.contextmanager
def load_context(runner: Any) -> Iterator[None]:
    """What surrounds loading and post-processing in a cold load."""
    scope = contextlib.nullcontext() if is_old() else runner.model_context()
    with scope, _module("model_loader.utils").set_default_torch_dtype(runner.model_config.dtype):
        yield


def renames_block_scales(module: Any) -> bool:
    """Whether this model's loader looks for `weight_scale_inv` as `weight_scale`. Llama's does, and many inherit it."""
    llama = sys.modules.get(f"{_SRT}.models.llama")
    return llama is not None and isinstance(module, llama.LlamaForCausalLM)


def rank_group() -> Any:
    """All the ranks of this replica, for messages between their CPUs."""
    return _module("distributed.parallel_state").get_world_group().cpu_group


def gathered_weights(runner: Any) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Each module whose weights decode context parallelism copies from all its ranks, and the step that does so."""
    parallel = None if is_old() else _module("runtime_context").get_parallel()
    if parallel is None or not parallel.dcp_enabled:
        return
    for module in runner.model.modules():
        if getattr(module, "w_kc_qrep", None) is not None:
            # One module at a time, so that no second copy of them all is made.
            yield module, functools.partial(type(runner)._prepare_replicated_q_proj, SimpleNamespace(model=module))
        if getattr(module, "_dcp_v_weights", None) is not None:
            yield module, functools.partial(module._prepare_dcp_v_weights, parallel.dcp_group)


def refusal(runner: Any) -> str | None:
    """Why SGLang itself holds that this model's weights cannot be replaced."""
    return None if is_old() else runner.weight_updater.load_rejection("a refit")


def scheduler_of(manager: Any) -> Any:
    return manager if is_old() else manager.scheduler


def replica_of(manager: Any) -> int:
    """The number of this rank's data-parallel group."""
    return int((manager if is_old() else _module("runtime_context").get_parallel()).dp_rank or 0)


def _pipeline() -> Any:
    return _module("distributed.parallel_state").get_pp_group()


def stage_of() -> int:
    """This rank's place in the pipeline."""
    return int(_pipeline().rank_in_group)


def ends_a_pipeline() -> bool:
    return 0 < stage_of() == _pipeline().world_size - 1


def _continuation() -> Any:
    return _module("managers.io_struct").ContinueGenerationReqInput(torch_empty_cache=False)


def _retraction() -> Any:
    """Running requests go back to the queue. Their keys and values are computed again, under the new weights."""
    return _module("managers.io_struct").PauseGenerationReqInput(mode="retract")


def suspend(scheduler: Any) -> None:
    """A pipeline's stages have been paused by then, through `pause_stages`."""
    if _pipeline().world_size == 1:
        scheduler.pause_generation(_retraction())


def proceed(scheduler: Any) -> None:
    if _pipeline().world_size == 1:
        scheduler.continue_generation(_continuation())


def record_version(scheduler: Any, weight_version: str) -> None:
    if not is_old():
        scheduler.record_weight_version_change(weight_version)


def flush_cache(scheduler: Any) -> bool:
    if not is_old():
        return bool(scheduler.flush_cache(empty_cache=False))
    # 0.5.12 refuses while requests wait, though a waiting request holds no cache. Nor does it flush a vision tower's.
    waiting, scheduler.waiting_queue = scheduler.waiting_queue, []
    try:
        if cache := getattr(sys.modules.get(f"{_SRT}.managers.mm_utils"), "embedding_cache", None):
            cache.clear()
        return bool(scheduler.flush_cache(empty_cache=False))
    finally:
        scheduler.waiting_queue = waiting


def rank_reply(text: str) -> Any:
    return _module("managers.io_struct").UpdateWeightsFromTensorReqOutput(success=True, message=text)


# In the tokenizer's process.


async def start_listening(tokenizer: Any) -> None:
    """What an engine's first request does. SGLang installs its signal handlers only if that is on the main thread."""
    tokenizer.auto_create_handle_loop()


async def ask_ranks(tokenizer: Any, parts: list[bytes]) -> list[str]:
    """The reply of each data-parallel group, in the order in which they came.

    It uses the channel of tensor updates, behind the locks that its route takes. No rank unpickles the parts.
    """
    tokenizer.auto_create_handle_loop()
    request = _module("managers.io_struct").UpdateWeightsFromTensorReqInput(
        serialized_named_tensors=parts, load_format=LOADER, flush_cache=False
    )
    return [str(reply.message) for reply in await tokenizer.update_weights_from_tensor_communicator(request)]


async def pause_stages(tokenizer: Any) -> None:
    """Each stage holds this message, and all that follow it, until it has no micro-batch in flight."""
    await tokenizer._async_dispatch_to_scheduler(_retraction())


async def continue_stages(tokenizer: Any) -> None:
    """By a message too, since SGLang holds both back, in their order, while the KV cache is released."""
    await tokenizer._async_dispatch_to_scheduler(_continuation())


def is_paused(tokenizer: Any) -> bool:
    """Whether the user's `pause_generation` has new requests wait."""
    return bool(tokenizer.is_pause)


def set_version(tokenizer: Any, weight_version: str) -> None:
    tokenizer._update_weight_version_if_provided(weight_version)


async def wake_readers(tokenizer: Any) -> None:
    """A writer that stops waiting does not tell the requests that queued behind it."""
    async with tokenizer.model_update_lock._cond:
        tokenizer.model_update_lock._cond.notify_all()


def readers(tokenizer: Any) -> int:
    """How many requests hold the reader lock. Each does so until its client has taken its last reply."""
    return int(tokenizer.model_update_lock._readers)


def is_generating(tokenizer: Any) -> bool:
    """Whether the scheduler still owes output to a request that was sent to it."""
    return any(
        (state.time_stats.api_server_dispatch_time if is_old() else state.dispatched) and not state.finished
        for state in tokenizer.rid_to_state.values()
    )


def is_health_check(request: Any) -> bool:
    return isinstance(request.rid, str) and request.rid.startswith(_module("constants").HEALTH_CHECK_RID_PREFIX)


def forget_request(tokenizer: Any, request: Any) -> None:
    """0.5.12 keeps the state of a request that fails before it is sent."""
    for rid in ([request.rid] if request.is_single else request.rid) if is_old() else ():
        tokenizer.rid_to_state.pop(rid, None)


def refused_check(reason: str) -> tuple[object, ...]:
    return (False, reason, None) if is_old() else (False, reason, None, None)


def refused_attachment(reason: str) -> Any:
    return _module("managers.io_struct").AttachHiCacheStorageReqOutput(success=False, message=reason)


def http_server() -> Any:
    """None in an `sglang.Engine` that serves no HTTP."""
    return sys.modules.get(f"{_SRT}.entrypoints.http_server")


def add_admin_route(server: Any, path: str, endpoint: Callable[..., Any]) -> None:
    """At the level where SGLang's middleware asks for the admin key, and not for the key of ordinary clients."""
    auth = _module("utils.auth")
    if is_old():
        auth.auth_level(auth.AuthLevel.ADMIN_OPTIONAL)(endpoint)
    else:
        auth.AUTH_LEVELS[path] = auth.AuthLevel.ADMIN_OPTIONAL
    routes = server.app.router.routes
    routes[:] = [route for route in routes if getattr(route, "path", None) != path]
    server.app.add_route(path, endpoint, methods=["POST"], include_in_schema=False)


def skip_warmup(server: Any, tokenizer: Any) -> None:
    """SGLang ends a server whose warm-up request fails, as it must in a blocked engine."""

    def mark_up(server_args: Any) -> bool:
        tokenizer.server_status = server.ServerStatus.Up
        return True

    original = server._wait_and_warmup
    server._wait_and_warmup = lambda *args, **kwargs: original(*args, **kwargs | {"execute_warmup_func": mark_up})
