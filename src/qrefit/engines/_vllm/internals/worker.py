"""One worker's part: the receiver's adapter, and the call through which its rank is reached."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from vllm.config import set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

from qrefit._errors import RecipeError, SyncError
from qrefit._receiver import Blank, Receiver
from qrefit._receiver.census import has_bytes
from qrefit._transaction import Rank
from qrefit._transport.wire import Message
from qrefit.engines._vllm.cold_load import ColdLoad
from qrefit.engines._vllm.internals import derived, kernels
from qrefit.engines._vllm.settings import DIALECT


class Loaded(NamedTuple):
    """What the loader leaves for the rank, which is made later, outside the memory that a sleep releases."""

    vllm_config: Any
    blank: Blank
    cold: ColdLoad


# Not an attribute of the model, where the census would find it.
_LOADED: WeakKeyDictionary[nn.Module, Loaded] = WeakKeyDictionary()


def expect(model: nn.Module, loaded: Loaded) -> None:
    """Call as the model is loaded. The worker's own extension class stays free for the framework."""
    _LOADED[model] = loaded
    WorkerBase.qrefit_step = _step
    WorkerWrapperBase.compile_or_warm_up_model = _warm_up


def _warm_up(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Executors call the wrapper, which has no such method of its own and would hand the call to any kind of worker."""
    result = wrapper.worker.compile_or_warm_up_model(*args, **kwargs)
    if isinstance(transfer := getattr(wrapper.worker, "weight_transfer_engine", None), Transfer):
        transfer.rank.learn_ahead()
    return result


def _step(worker: Any, text: str) -> str:
    return json.dumps(worker.weight_transfer_engine.rank.handle(json.loads(text)))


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
        with self._as_at_start():
            if isinstance(method := getattr(module, "quant_method", None), QuantizeMethodBase):
                method.process_weights_after_loading(module)
            derived.repeat(module, self._config.model_config.dtype)


def _gather(names: list[str]) -> list[list[str]]:
    world = get_world_group()
    everyone = [names] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(everyone, names, group=world.cpu_group)
    return everyone


class _Worker(Rank):
    """vLLM's attention layers hold the KV cache, which is still unmapped when a sync follows a sleep."""

    def __init__(self, receiver: Receiver, model: nn.Module) -> None:
        super().__init__(receiver, flush=lambda: None)  # The pause has dropped the caches, and nothing ran since.
        self._model, self._knows_caches = model, False

    def handle(self, message: Message) -> Message:
        if not self._knows_caches:  # The cache is made after the rank, and before its first step.
            caches = tree_leaves([getattr(module, "kv_cache", None) for module in self._model.modules()])
            self.receiver.leave_alone(filter(has_bytes, caches))
            self._knows_caches = True
        if message.get("op") == "sleep":
            # In 0.24, latent attention keeps its last prefill's workspace, which wakes only with the cache.
            for module in self._model.modules():
                if hasattr(backend := getattr(module, "prefill_backend", None), "_prefill_metadata"):
                    vars(backend)["_prefill_metadata"] = None
        return super().handle(message)


class Transfer(WeightTransferEngine):
    """Holds a worker's rank. Steps come through `qrefit_step`, because vLLM's `update_weights` can return no reply."""

    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if (loaded := _LOADED.pop(self.model, None)) is None:
            raise RecipeError("qrefit's loader did not load this model. Pass on what launch_args returns unchanged.")
        manifest = loaded.cold.manifest
        manifest = replace(manifest, kernels=kernels.activations(self.model, manifest.recipe))
        adapter = _Adapter(loaded.vllm_config, self.model)
        receiver = Receiver(adapter, loaded.blank, manifest, DIALECT, loaded.cold.scales, gather=_gather)
        self.rank = _Worker(receiver, self.model)

    def _refuse(self, *_: Any) -> Any:
        raise SyncError("This engine takes weights only as a transaction. Send them with qrefit.connect(...).sync().")

    def _nothing(self) -> None:
        """Between two calls to a rank, every module is already whole."""

    parse_init_info = parse_update_info = init_transfer_engine = receive_weights = trainer_send_weights = _refuse
    start_weight_update = finish_weight_update = shutdown = _nothing
