"""All that depends on vLLM's private names, as of 0.35.0."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus
from typing import Any
from weakref import WeakKeyDictionary

import torch
import vllm
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.exceptions import GracefulHTTPError
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from qrefit._dialects import members
from qrefit._errors import EngineBlocked, RecipeError, SyncError
from qrefit._manifest import Manifest
from qrefit._receiver import Blank, Receiver
from qrefit._recipe import Recipe
from qrefit._sender import quantized_runs
from qrefit._transaction import Rank
from qrefit._transaction.scores import Scores
from qrefit._transport.http import ROUTE
from qrefit._transport.route import respond
from qrefit._transport.wire import Message
from qrefit._weights import Checkpoint
from qrefit.engines._vllm import NAME, scoring
from qrefit.engines._vllm.front import Front
from qrefit.engines._vllm.launch import DIALECT, engine_args

_PAUSE_MODES = {"drain": "wait", "abort": "abort", "continue": "keep"}
# Post-load hooks that derive nothing from weights, unless their module has the attribute named.
_IDLE_HOOKS = {"Attention": "has_sink", "MMEncoderAttention": "", "MoERunner": "_fse_fuse_gate"}
_COLD_LOADS: WeakKeyDictionary[nn.Module, tuple[Blank, Manifest]] = WeakKeyDictionary()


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


@register_model_loader(NAME)  # A worker imports this module for `WorkerCalls`, before it loads.
class Loader(DefaultModelLoader):
    """vLLM's own cold load, with the blank state recorded first, and the checkpoint quantized on its way in."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config={}))
        self._settings = load_config.model_loader_extra_config

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        if model_config.word_embeddings_untied_by_checkpoint:  # The manifest has one tensor for both, as a trainer has.
            model_config.word_embeddings_untied_by_checkpoint = False
            model_config.hf_config.tie_word_embeddings = model_config.hf_text_config.tie_word_embeddings = True
        return super().create_model(vllm_config, model_config, prefix)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        for entry, first, parts in quantized_runs(_COLD_LOADS[model][1], Checkpoint(model_config.model)):
            # Copies, since some loaders keep a tensor until its partner comes.
            yield from members(DIALECT.spell(entry, {name: part.clone() for name, part in parts.items()}), first)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        _refuse_derived_weights(model)
        manifest = Manifest.resolve(model_config.model, Recipe._from_dict(self._settings["recipe"]))
        if manifest.digest != self._settings["digest"]:
            raise RecipeError(
                f"This worker finds other tensors in {model_config.model} than the server did. "
                "Give every host the same model, and the same versions of qrefit and transformers."
            )
        _COLD_LOADS[model] = Blank(model), manifest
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


class Transfer(WeightTransferEngine):
    """One worker's rank. Buckets come through `WorkerCalls`, because vLLM's `update_weights` can return no reply."""

    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: nn.Module) -> None:
        super().__init__(config, vllm_config, device, model)
        if model not in _COLD_LOADS:
            raise RecipeError("qrefit's loader did not load this model. Start it with `qrefit serve --engine vllm`.")
        receiver = Receiver(_Adapter(vllm_config, model), *_COLD_LOADS[model], DIALECT)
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

    def qrefit_step(self, text: str, payload: bytes) -> str:
        return json.dumps(self.weight_transfer_engine.rank.handle(json.loads(text), payload))


class _Client:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._updating = False

    async def ask(self, text: str, payload: bytes) -> list[str]:
        return await self._engine.collective_rpc("qrefit_step", args=(text, payload))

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
        front, add_request = Front(_Client(engine)), engine.add_request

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

    if vllm.envs.VLLM_SERVER_DEV_MODE:
        raise RecipeError("VLLM_SERVER_DEV_MODE adds routes that can resume the engine in mid-sync. Unset it.")
    if vllm.envs.VLLM_PLUGINS is not None and NAME not in vllm.envs.VLLM_PLUGINS:
        raise RecipeError(f"VLLM_PLUGINS leaves out qrefit's plugin. Add {NAME} to it.")
    cli_env_setup()
    parser = make_arg_parser(FlexibleArgumentParser(prog="qrefit serve --engine vllm"))
    args = parser.parse_args(["--host", "127.0.0.1", *flags])
    if args.model_tag or args.model != parser.get_default("model"):
        raise RecipeError(f"The flags name another model than {model}. Give one model, before them.")
    vars(args).update(engine_args(model, recipe, vars(args)), middleware=[*args.middleware, f"{__name__}.Middleware"])
    configure_logging_from_args(args)
    validate_parsed_serve_args(args)
    uvloop.run(run_server(args))
