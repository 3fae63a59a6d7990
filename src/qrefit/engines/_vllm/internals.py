"""All that depends on vLLM's private names, as of 0.35.0."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import vllm
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.exceptions import GracefulHTTPError
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.platforms import current_platform
from vllm.utils import deep_gemm
from vllm.utils.torch_utils import set_default_torch_dtype

from qrefit._dialects import members
from qrefit._errors import EngineBlocked, RecipeError, SyncError
from qrefit._manifest import Manifest
from qrefit._receiver import Blank, Receiver
from qrefit._recipe import Recipe
from qrefit._recipe.activations import FLOAT_SCALES, Activations, Rounding, joined
from qrefit._sender import quantized_runs
from qrefit._transaction import Rank
from qrefit._transaction.journal import Journal
from qrefit._transaction.scores import Scores
from qrefit._transport.http import ROUTE
from qrefit._transport.route import respond
from qrefit._transport.wire import Message
from qrefit._weights import Checkpoint
from qrefit._weights.stored_scales import StoredScales
from qrefit.engines._vllm import NAME, scoring
from qrefit.engines._vllm.front import Front
from qrefit.engines._vllm.launch import DIALECT, engine_args
from qrefit.engines._vllm.unsupported import refuse_configuration, refuse_environment

_PAUSE_MODES = {"drain": "wait", "abort": "abort", "continue": "keep"}
# Post-load hooks that derive nothing from weights, unless their module has the attribute named.
_IDLE_HOOKS = {"Attention": "has_sink", "MMEncoderAttention": "", "MoERunner": "_fse_fuse_gate"}


class _ColdLoad(NamedTuple):
    blank: Blank
    manifest: Manifest
    scales: StoredScales


_COLD_LOADS: WeakKeyDictionary[nn.Module, _ColdLoad] = WeakKeyDictionary()


def _refuse_derived_weights(model: nn.Module) -> None:
    """Such a hook reads other modules' weights, so a refit of those would leave its result stale."""
    for name, module in model.named_modules():
        hook = getattr(module, "process_weights_after_loading", None)
        if callable(hook) and not isinstance(module, QuantizeMethodBase):
            unless = _IDLE_HOOKS.get(hook.__qualname__.partition(".")[0])
            if unless is None or getattr(module, unless, False):
                raise RecipeError(
                    f"vLLM derives tensors from other layers' weights in {name or 'this model'} "
                    f"({hook.__qualname__}), which qrefit cannot repeat. Serve this model with SGLang."
                )


def _fp8_rule(recipe: Recipe) -> str | None:
    return recipe._rule("fp8") if "fp8" in (recipe.linear, recipe.moe) else None


def _requantizing_switch() -> tuple[str, Callable[[], bool]]:
    """The variable under which DeepGEMM wants block FP8 scales to be powers of two, and whether it is in force.

    On Blackwell it knows no other scales, so other kernels must take its place.
    """
    if current_platform.is_cuda() and current_platform.has_device_capability(100):
        return "VLLM_USE_DEEP_GEMM", deep_gemm.is_deep_gemm_supported
    return "VLLM_USE_DEEP_GEMM_E8M0", deep_gemm.is_deep_gemm_e8m0_used


def prepare_environment(recipe: Recipe) -> None:
    """Call before vLLM makes its configuration. Workers inherit the variables."""
    refuse_environment(vllm.envs)
    if vllm.envs.VLLM_PLUGINS is not None and NAME not in vllm.envs.VLLM_PLUGINS:
        raise RecipeError(f"VLLM_PLUGINS leaves out qrefit's plugin. Add {NAME} to it.")
    if _fp8_rule(recipe) == "amax":
        os.environ.setdefault(_requantizing_switch()[0], "0")


def _keep_fp8_weights(recipe: Recipe) -> None:
    """Sees to it that this worker computes with the codes and scales that it is given."""
    name, in_force = _requantizing_switch()
    if _fp8_rule(recipe) == "round_up":
        fp8_utils.requant_weight_ue8m0_inplace = _leave_codes
    elif _fp8_rule(recipe) and in_force():
        raise RecipeError(
            f"With {name}=1, vLLM's DeepGEMM takes only powers of two as block FP8 scales, and would not compute "
            f"with the trainer's numbers. Set {name}=0, or use scale_rule='round_up', whose scales are such."
        )


def _leave_codes(weight: torch.Tensor, scale: torch.Tensor, block_size: Any = None) -> None:
    """Stands for vLLM's requantization, which would round small blocks anew though their scales are powers of two.

    Only the random scales of a rehearsal have a mantissa to clear.
    """
    scale.data.view(torch.int32).bitwise_and_(0x7F800000)


def _rounding(module: nn.Module, recipe: Recipe) -> tuple[str, Rounding] | None:
    """A layer's setting in the recipe, and what its kernel does with activations, if that is known."""
    method: Any = getattr(module, "quant_method", None)
    owner = getattr(module, "scheme", None) or method
    experts = getattr(method, "experts_cls", None)
    dense = getattr(owner, "kernel", None) or getattr(owner, "fp8_linear", None)
    if not (experts or dense) or "Unquantized" in type(method).__name__:
        return None
    setting, kernel = ("moe", experts.__name__) if experts else ("linear", type(dense).__name__)
    if "Humming" in kernel or (format := getattr(recipe, setting)) is None:
        return None
    if re.search("Marlin|W4A16|EmulationMxfp8Linear", kernel):
        return setting, False
    if format == "fp8" and recipe._rule(format) == "round_up":
        powers = deep_gemm.is_deep_gemm_e8m0_used() and re.search("(?i)DeepGemm|TritonExperts", kernel)
        return setting, True if powers else FLOAT_SCALES
    return setting, True


def _kernels(model: nn.Module, recipe: Recipe) -> Activations | None:
    found = dict(filter(None, (_rounding(module, recipe) for module in model.modules())))
    return joined(found) if found else None


@register_model_loader(NAME)  # A worker imports this module for `WorkerCalls`, before it loads.
class Loader(DefaultModelLoader):
    """vLLM's own cold load, with the blank state recorded first, and the checkpoint quantized on its way in."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config={}))
        self._settings = load_config.model_loader_extra_config
        self._recipe = Recipe._from_dict(self._settings["recipe"])

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        refuse_environment(vllm.envs)
        refuse_configuration(vllm_config)
        _keep_fp8_weights(self._recipe)
        if model_config.word_embeddings_untied_by_checkpoint:  # The manifest has one tensor for both, as a trainer has.
            model_config.word_embeddings_untied_by_checkpoint = False
            model_config.hf_config.tie_word_embeddings = model_config.hf_text_config.tie_word_embeddings = True
        return super().create_model(vllm_config, model_config, prefix)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        for entry, first, parts in quantized_runs(_COLD_LOADS[model].manifest, self._checkpoint):
            # Copies, since some loaders keep a tensor until its partner comes.
            yield from members(DIALECT.spell(entry, {name: part.clone() for name, part in parts.items()}), first)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        _refuse_derived_weights(model)
        self._checkpoint = checkpoint = Checkpoint(self._settings["model"], self._settings["revision"])
        manifest = Manifest.resolve(checkpoint.folder, self._recipe, config=checkpoint.config)
        if manifest.digest != self._settings["digest"]:
            raise RecipeError(
                f"This worker finds other tensors in {model_config.model} than the server did. "
                "Give every host the same model, and the same versions of qrefit and transformers."
            )
        scales = StoredScales(manifest)
        scales.read(checkpoint)
        _COLD_LOADS[model] = _ColdLoad(Blank(model), manifest, scales)
        super().load_weights(model, model_config)


class _Adapter:
    def __init__(self, vllm_config: Any, model: Any) -> None:
        self._config = vllm_config
        self.model: Any = model

    @contextmanager
    def _as_at_start(self) -> Iterator[None]:
        with set_current_vllm_config(self._config), set_default_torch_dtype(self._config.model_config.dtype):
            yield

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        with self._as_at_start():
            self.model.load_weights(tensors)

    def post_process(self, module: Any) -> None:
        if isinstance(method := getattr(module, "quant_method", None), QuantizeMethodBase):
            with self._as_at_start():
                method.process_weights_after_loading(module)


def _gather(names: list[str]) -> list[list[str]]:
    world = get_world_group()
    everyone = [names] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(everyone, names, group=world.cpu_group)
    return everyone


class Transfer(WeightTransferEngine):
    """One worker's rank. Buckets come through `WorkerCalls`, because vLLM's `update_weights` can return no reply."""

    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: nn.Module) -> None:
        super().__init__(config, vllm_config, device, model)
        if model not in _COLD_LOADS:
            raise RecipeError("qrefit's loader did not load this model. Start it with `qrefit serve --engine vllm`.")
        blank, manifest, scales = _COLD_LOADS[model]
        manifest = replace(manifest, kernels=_kernels(model, manifest.recipe))
        receiver = Receiver(_Adapter(vllm_config, model), blank, manifest, DIALECT, scales, gather=_gather)
        self.rank = Rank(receiver, flush=lambda: None)  # The pause has dropped the caches, and nothing ran since.

    def _refuse(self, *_: Any) -> Any:
        raise SyncError("This engine takes weights only as a transaction. Send them with qrefit.connect(URL).sync().")

    def _nothing(self) -> None:
        """Between two calls to a rank, every module is already whole."""

    parse_init_info = parse_update_info = init_transfer_engine = receive_weights = _refuse
    start_weight_update = finish_weight_update = shutdown = _nothing


class WorkerCalls:
    """vLLM mixes this into its worker."""

    weight_transfer_engine: Transfer

    def qrefit_step(self, text: str) -> str:
        return json.dumps(self.weight_transfer_engine.rank.handle(json.loads(text)))


class _Client:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._updating = False

    async def ask(self, text: str) -> list[str]:
        return await self._engine.collective_rpc("qrefit_step", args=(text,))

    def is_busy(self) -> bool:
        return bool(self._engine.output_processor.has_unfinished_requests())

    async def pause(self, in_flight: str) -> None:
        await self._engine.pause_generation(mode=_PAUSE_MODES[in_flight], clear_cache=True)
        await self._engine.start_weight_update()
        self._updating = True

    async def resume(self, version: int | None) -> None:
        if version is None:
            await self._engine.pause_generation(mode="abort", clear_cache=True)
        if self._updating:
            self._updating = False
            await self._engine.finish_weight_update(None if version is None else str(version))
        await self._engine.resume_generation()

    async def score(self, prompts: list[list[int]], steps: int) -> Scores:
        return await scoring.score(self._engine, prompts, steps)

    def describe(self) -> Message:
        return {"engine": f"vllm {vllm.__version__}"}


class Middleware:
    """Puts the route in front of vLLM's app, and the front's gate before its scheduler."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._front: Front | None = None

    async def _start(self, engine: Any) -> Front:
        journal = Journal("vllm.qrefit", metrics=True)  # vLLM shows only the lines of its own loggers.
        front, add_request = Front(_Client(engine), journal), engine.add_request

        async def gated(*args: Any, **kwargs: Any) -> Any:
            try:
                return await front.admit(lambda: add_request(*args, **kwargs))
            except EngineBlocked as error:
                raise GracefulHTTPError(str(error), HTTPStatus.SERVICE_UNAVAILABLE) from None

        engine.add_request = gated
        await engine.update_weight_version("0")
        return front

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from starlette.requests import Request

        state = scope["app"].state
        if self._front is None:  # The first call is the app's start-up, before any request.
            self._front = await self._start(state.engine_client)
        if scope["type"] != "http" or scope["path"].removeprefix(scope.get("root_path", "")) != ROUTE:
            return await self._app(scope, receive, send)
        keys = [key for key in state.args.api_key or [vllm.envs.VLLM_API_KEY] if key]
        response = await respond(Request(scope, receive), self._front.coordinator, keys)
        return await response(scope, receive, send)


def serve(model: str, recipe: Recipe, flags: Sequence[str]) -> None:
    """Runs vLLM's HTTP server in this process, until it is told to stop."""
    import uvloop
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.entrypoints.launchers.api_server.entry import run_server
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    prepare_environment(recipe)
    cli_env_setup()
    parser = make_arg_parser(FlexibleArgumentParser(prog="qrefit serve --engine vllm"))
    args = parser.parse_args(["--host", "127.0.0.1", *flags])
    if args.model_tag or args.model != parser.get_default("model"):
        raise RecipeError(f"The flags name another model than {model}. Give one model, before them.")
    vars(args).update(engine_args(model, recipe, vars(args)), middleware=[*args.middleware, f"{__name__}.Middleware"])
    configure_logging_from_args(args)
    validate_parsed_serve_args(args)
    uvloop.run(run_server(args))
