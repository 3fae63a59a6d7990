"""SGLang's private names. Where releases differ, this looks for what is there, and never at the version's number."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from qrefit.engines.sglang._settings import LOADER

_SRT = "sglang.srt"
_TOKENIZER = f"{_SRT}.managers.tokenizer_manager.TokenizerManager"
_CONTROL = f"{_SRT}.managers.tokenizer_control_mixin.TokenizerControlMixin"
_SCHEDULER = f"{_SRT}.managers.scheduler.Scheduler"
_UPDATERS = (
    f"{_SRT}.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager",
    f"{_SRT}.managers.scheduler_update_weights_mixin.SchedulerUpdateWeightsMixin",
)
# What qrefit calls in any engine, besides what it hooks.
_IN_FRONT = (
    f"{_TOKENIZER}._update_weight_version_if_provided",
    f"{_TOKENIZER}.auto_create_handle_loop",
    f"{_SRT}.constants.HEALTH_CHECK_RID_PREFIX",
)
_IN_RANKS = (
    *(f"{_SCHEDULER}.{name}" for name in ("pause_generation", "continue_generation", "flush_cache", "is_fully_idle")),
    f"{_SCHEDULER}._get_new_batch_prefill_raw",
    f"{_SRT}.model_loader.loader.DefaultModelLoader._get_all_weights",
    f"{_SRT}.model_loader.loader.DefaultModelLoader._prepare_weights",
)
_CACHE_POLLS = 30_000  # A millisecond apart. It is a count, since each is a collective call.
# The weight checker's actions that write nothing.
READING_CHECKS = ("snapshot", "compare", "checksum", "raw_checksum")


def _module(name: str) -> Any:
    return importlib.import_module(f"{_SRT}.{name}")


@functools.cache
def version() -> str:
    return str(importlib.import_module("sglang").__version__)


def _find(path: str) -> Any:
    """What a dotted path names, or None."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


def _parallel() -> Any:
    """The rank's place among the others, in releases that keep that in one object."""
    get = _find(f"{_SRT}.runtime_context.get_parallel")
    return get and get()


@functools.cache
def targets() -> dict[str, list[str]]:
    """For each hook, what it wraps. All of SGLang's routes that change weights are among that, known or not."""
    manager = next(filter(_find, _UPDATERS), _UPDATERS[0])
    routes = [name for name in dir(_find(_CONTROL)) if name.startswith(("update_weights_from_", "begin_weight_update"))]
    return {
        "load_model": [f"{_SRT}.model_executor.model_runner.ModelRunner.load_model"],
        "choose_loader": [f"{_SRT}.model_loader.loader.get_model_loader"],
        "configure": [f"{_SRT}.configs.model_config.ModelConfig.__init__"],
        "start_scheduler": [f"{_SCHEDULER}.__init__"],
        "rank_message": [f"{manager}.update_weights_from_tensor"],
        "start_front": [f"{_TOKENIZER}.__init__"],
        "relay": [f"{_TOKENIZER}.generate_request"],
        # The first thing that a request does once it holds the reader lock.
        "admit": [f"{_TOKENIZER}._validate_and_resolve_lora"],
        "user_pause": [f"{_TOKENIZER}.pause_generation", f"{_TOKENIZER}.continue_generation"],
        "sleep": [f"{_CONTROL}.release_memory_occupation"],
        "wake": [f"{_CONTROL}.resume_memory_occupation"],
        "stock_update": [f"{_CONTROL}.{name}" for name in routes],
        "check_weights": [f"{_CONTROL}.check_weights"],
        "attach_storage": [f"{_CONTROL}.attach_hicache_storage"],
        "stock_reload": [f"{_TOKENIZER}.update_weights_from_disk"],
    }


def add_hook(target: str, hook: Callable[..., Any]) -> None:
    registry = _module("plugins.hook_registry")
    registry.HookRegistry.register(target, hook, registry.HookType.AROUND)


def dead_hooks() -> list[str]:
    """SGLang only logs a hook that it could not apply, and starts without it."""
    applied = _module("plugins.hook_registry").HookRegistry._patched
    wanted = (target for each in targets().values() for target in each)
    return [target for target in wanted if target not in applied or not hasattr(_find(target), "__wrapped__")]


def missing() -> list[str]:
    """The hooks that are not live, and the names that this release lacks."""
    return dead_hooks() + [path for path in (*_IN_FRONT, *_IN_RANKS) if _find(path) is None]


def pauses_stages() -> bool:
    """Whether a pause waits until no micro-batch is in flight."""
    return _find(f"{_SCHEDULER}._pp_retract_microbatches") is not None


def resolved_arguments(server_args: Any) -> dict[str, Any]:
    """What the engine goes by. Later releases keep that apart from what it was given."""
    return dict(server_args.resolved_dict() if hasattr(server_args, "resolved_dict") else vars(server_args))


# In a scheduler's process.


def default_loader() -> Any:
    return _module("model_loader.loader").DefaultModelLoader


def checkpoint_folder(loader: Any, model_config: Any) -> str:
    return str(loader._prepare_weights(model_config.model_path, model_config.revision, False)[0])


@contextlib.contextmanager
def load_context(runner: Any) -> Iterator[None]:
    """What surrounds loading and post-processing in a cold load."""
    with contextlib.ExitStack() as scopes:
        if runner.is_draft_worker:
            for name in ("speculative_moe_backend_context", "speculative_moe_a2a_backend_context"):
                scopes.enter_context(getattr(_module("layers.moe.utils"), name, contextlib.nullcontext)())
        scopes.enter_context(getattr(runner, "model_context", contextlib.nullcontext)())
        scopes.enter_context(_module("model_loader.utils").set_default_torch_dtype(runner.model_config.dtype))
        yield


def renames_block_scales(module: Any) -> bool:
    """Whether this model's loader looks for `weight_scale_inv` as `weight_scale`. Llama's does, and many inherit it."""
    llama = sys.modules.get(f"{_SRT}.models.llama")
    return llama is not None and isinstance(module, llama.LlamaForCausalLM)


def shuffles_gate_rows(module: Any) -> bool:
    """Beside FP8, Marlin takes it that MXFP4 experts with a scaled gate have gate and up rows interleaved."""
    config = getattr(module, "moe_runner_config", None)
    on_marlin = type(getattr(module, "quant_method", None)).__name__ == "Mxfp4MarlinMoEMethod"
    return on_marlin and config is not None and config.gemm1_alpha is not None


def rank_group() -> Any:
    """All the ranks of this replica, for messages between their CPUs."""
    return _module("distributed.parallel_state").get_world_group().cpu_group


def gathered_weights(runner: Any) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Each module whose weights decode context parallelism copies from all its ranks, and the step that does so."""
    if not getattr(parallel := _parallel(), "dcp_enabled", False):
        return
    for module in runner.model.modules():
        if getattr(module, "w_kc_qrep", None) is not None:
            # One module at a time, so that no second copy of them all is made.
            yield module, functools.partial(type(runner)._prepare_replicated_q_proj, SimpleNamespace(model=module))
        if getattr(module, "_dcp_v_weights", None) is not None:
            yield module, functools.partial(module._prepare_dcp_v_weights, parallel.dcp_group)


def head_rows(scheduler: Any) -> tuple[Any, Any, Any] | None:
    """With a token map: the draft's head, the model's, and the rows of that which the draft's is a copy of."""
    if not scheduler.server_args.speculative_token_map:
        return None
    outer = scheduler.draft_worker
    worker = outer if hasattr(outer, "hot_token_id") else outer.draft_worker
    if scheduler.spec_algorithm.is_eagle3() or getattr(worker, "hot_token_id", None) is None:
        return None
    draft = (getattr(worker, "draft_runner", None) or worker.model_runner).model
    return draft.lm_head.weight, scheduler.tp_worker.model_runner.model.get_embed_and_head()[1], worker.hot_token_id


def refusal(runner: Any) -> str | None:
    """Why SGLang itself holds that this model's weights cannot be replaced."""
    reason: str | None = None
    updater: Any = getattr(runner, "weight_updater", None)
    if hasattr(updater, "load_rejection"):
        reason = updater.load_rejection("a refit")
    elif derived := getattr(inspect.getmodule(updater), "_unsupported_derived_weight_cache_error", None):
        reason = derived(runner.model) if inspect.signature(derived).parameters else derived()
    return reason


def scheduler_of(manager: Any) -> Any:
    """The manager of weight updates is the scheduler itself, or a part that was given one of its methods."""
    return getattr(manager, "scheduler", None) or manager.flush_cache.__self__


def control_group(manager: Any, *, apart: bool) -> Any:
    """The ranks that get a message in the same step as this one. Attention groups may get theirs `apart`."""
    if not apart:
        return manager.tp_cpu_group
    return scheduler_of(manager).attn_tp_cpu_group


def replica_of(manager: Any) -> int:
    """The number of this rank's data-parallel group."""
    scheduler = scheduler_of(manager)
    place = scheduler if hasattr(scheduler, "dp_rank") else getattr(scheduler, "ps", None) or _parallel()
    return int(place.dp_rank or 0)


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


def idle(scheduler: Any) -> None:
    """As `suspend`, but the loop runs on with no request of its own, since other attention groups wait for it."""

    def no_batch(**given: Any) -> Any:
        return (None, given["running_batch"]) if "running_batch" in given else None

    state = getattr(scheduler, "pause_state", None)
    was_paused = state.paused if state else scheduler._engine_paused
    scheduler.pause_generation(_retraction())
    scheduler._get_new_batch_prefill_raw = no_batch
    if not was_paused:
        scheduler.continue_generation(_continuation())


def stop_idling(scheduler: Any) -> None:
    vars(scheduler).pop("_get_new_batch_prefill_raw", None)


def proceed(scheduler: Any) -> None:
    if _pipeline().world_size == 1:
        scheduler.continue_generation(_continuation())


def expert_placement(runner: Any) -> list[list[int]] | None:
    """With EPLB, for each layer the expert that each of all ranks' slots holds now."""
    if getattr(runner, "eplb_manager", None) is None:
        return None
    return list(_module("eplb.expert_location").get_global_expert_location_metadata().physical_to_logical_map.tolist())


def hold_experts(runner: Any, *, held: bool) -> None:
    """Stops EPLB between two layers' moves, or lets it go on from there."""
    if (manager := getattr(runner, "eplb_manager", None)) is not None:
        vars(manager).pop("on_forward_pass_end", None)
        if held:
            manager.on_forward_pass_end = lambda: None


def record_version(scheduler: Any, weight_version: str) -> None:
    if hasattr(scheduler, "record_weight_version_change"):
        scheduler.record_weight_version_change(weight_version)


def _is_idle(scheduler: Any, *args: Any, **kwargs: Any) -> bool:
    """SGLang also counts requests that wait for their turn or their grammar, though those hold no cache."""
    grammars = scheduler.grammar_manager
    queues = scheduler.waiting_queue, grammars.grammar_queue
    scheduler.waiting_queue, grammars.grammar_queue = [], []
    try:
        return bool(type(scheduler).is_fully_idle(scheduler, *args, **kwargs))
    finally:
        scheduler.waiting_queue, grammars.grammar_queue = queues


def await_cache_copies(scheduler: Any) -> None:
    """Only a scheduler that runs takes note of the copies to the host that have ended. All ranks call it, or none."""
    for _ in range(_CACHE_POLLS if scheduler.enable_hierarchical_cache else 0):
        if _is_idle(scheduler):
            break
        getattr(scheduler.tree_cache, "flush_pending_backups", lambda: None)()
        scheduler.tree_cache.check_hicache_events()
        time.sleep(0.001)


def flush_cache(scheduler: Any) -> bool:
    for name in ("mm_utils", "mm_schedule"):  # Most releases do not flush a vision tower's.
        if (cache := getattr(sys.modules.get(f"{_SRT}.managers.{name}"), "embedding_cache", None)) is not None:
            cache.clear()
    scheduler.is_fully_idle = functools.partial(_is_idle, scheduler)
    try:
        return bool(scheduler.flush_cache(empty_cache=False))
    finally:
        del scheduler.is_fully_idle


def _lora_ref(name: str, lora_id: str, pinned: bool) -> Any:
    """Under this path SGLang knows that it cannot read the adapter again."""
    return _module("lora.lora_registry").LoRARef(lora_id=lora_id, lora_name=name, lora_path="__tensor__", pinned=pinned)


def load_lora(runner: Any, name: str, lora_id: str, pinned: bool, tensors: Any, config: Any) -> str | None:
    """Returns why SGLang refuses it, if it does. It takes no name twice, and requests go by the id."""
    refs = runner.lora_manager.lora_refs
    for old in [ref for ref in refs.values() if ref.lora_name == name]:
        refs[old.lora_id] = _lora_ref(f"{name} ({old.lora_id})", old.lora_id, old.pinned)
    result = runner.lora_manager.load_lora_adapter_from_tensors(_lora_ref(name, lora_id, pinned), tensors, config)
    return None if result.success else str(result.error_message)


def lora_layers(runner: Any, lora_id: str) -> Iterator[tuple[list[str], list[str]]]:
    """For each layer of this pipeline stage, the names of an adapter's tensors, and of the modules that have LoRA."""
    manager = runner.lora_manager
    for layer, modules in zip(manager.loras[lora_id].layers, manager.lora_modules, strict=True):
        if modules or _pipeline().world_size == 1:
            yield list(layer.weights), list(modules)


def unload_loras(runner: Any, ids: list[str]) -> None:
    manager = runner.lora_manager
    for ref in [manager.lora_refs[each] for each in ids if each in manager.lora_refs]:
        manager.unload_lora_adapter(ref)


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


def is_lora_pinned(tokenizer: Any, name: str) -> bool:
    return bool(getattr(tokenizer.lora_registry._registry.get(name), "pinned", False))


async def redirect_lora(tokenizer: Any, name: str, lora_id: str, pinned: bool) -> list[str]:
    """No request finds the name missing in between. Returns the id that it had, if any."""
    registry = tokenizer.lora_registry
    async with registry._registry_lock.writer_lock:
        old = registry._registry.pop(name, None)
        tokenizer.lora_ref_cache[name] = ref = _lora_ref(name, lora_id, pinned)
        registry._register_adapter(ref)
    return [] if old is None else [old.lora_id]


def unfinished_requests(tokenizer: Any) -> list[Any]:
    """Also those whose client has left."""
    return [state.obj for state in tokenizer.rid_to_state.values() if not state.finished]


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
        (getattr(state, "dispatched", False) or state.time_stats.api_server_dispatch_time) and not state.finished
        for state in tokenizer.rid_to_state.values()
    )


def is_health_check(request: Any) -> bool:
    return isinstance(request.rid, str) and request.rid.startswith(_module("constants").HEALTH_CHECK_RID_PREFIX)


def forget_request(tokenizer: Any, request: Any) -> None:
    """Early releases keep the state of a request that fails before it is sent."""
    if not any(name.startswith(("_discard_pending_req_states", "_release_req_states")) for name in dir(tokenizer)):
        for rid in [request.rid] if request.is_single else request.rid:
            tokenizer.rid_to_state.pop(rid, None)


def refused_check(check: Callable[..., Any], reason: str) -> tuple[object, ...]:
    """What SGLang's own `check` would return."""
    has_checksum = "per_engine_checksum" in inspect.unwrap(check).__code__.co_varnames
    return (False, reason, None, None) if has_checksum else (False, reason, None)


def refused_attachment(reason: str) -> Any:
    return _module("managers.io_struct").AttachHiCacheStorageReqOutput(success=False, message=reason)


def http_server() -> Any:
    """None in an `sglang.Engine` that serves no HTTP."""
    return sys.modules.get(f"{_SRT}.entrypoints.http_server")


def updates_are_open() -> bool:
    """Whether SGLang's own update routes are open to all in a server without a key, and not to none."""
    return not hasattr(_module("utils.auth"), "AUTH_LEVELS")


def add_admin_route(server: Any, path: str, endpoint: Callable[..., Any]) -> None:
    """At the level where SGLang's middleware asks for the admin key, and not for the key of ordinary clients."""
    auth = _module("utils.auth")
    if updates_are_open():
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
