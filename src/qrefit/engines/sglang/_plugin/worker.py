"""One scheduler's part: the receiver's adapter, and the steps that need the scheduler itself."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from qrefit._errors import SyncError
from qrefit._receiver import Receiver
from qrefit._transaction import Rank
from qrefit._transport.wire import Message
from qrefit.engines.sglang._plugin import internals
from qrefit.engines.sglang._plugin.cold_load import ColdLoad

# Not an attribute of the model, where the census would find it.
_WORKERS: dict[int, "Worker"] = {}


class _Adapter:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.model: Any = runner.model

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        with internals.load_context(self._runner):
            self.model.load_weights(tensors)

    def post_process(self, module: nn.Module) -> None:
        if (method := getattr(module, "quant_method", None)) is not None:
            with internals.load_context(self._runner):
                method.process_weights_after_loading(module)


class Worker(Rank):
    """A rank that can also stop its scheduler. The scheduler is made after the model, so it is set later."""

    scheduler: Any = None

    def __init__(self, runner: Any, receiver: Receiver) -> None:
        super().__init__(receiver, self._flush_cache)
        self._runner = runner

    @classmethod
    def attach(cls, runner: Any, load: ColdLoad) -> None:
        if load.blank is None:
            raise SyncError("SGLang loaded this model past qrefit's hook. Launch it without a special loader.")
        _WORKERS[id(runner.model)] = cls(runner, Receiver(_Adapter(runner), load.blank, load.manifest, load.dialect))

    def handle_text(self, text: bytes, payload: bytes) -> Message:
        return self.handle(json.loads(text), payload)

    def _flush_cache(self) -> None:
        if not internals.flush_cache(self.scheduler):
            raise SyncError("SGLang refused to flush its prefix cache, since requests still hold parts of it.")

    def _on_hello(self, message: Message) -> Message:
        if dead := internals.dead_hooks():
            raise SyncError(f"qrefit's hook on {dead[0]} is not live.")
        if reason := internals.refusal(self._runner):
            raise SyncError(f"SGLang cannot replace this model's weights: {reason}")
        return super()._on_hello(message)

    def _on_suspend(self, message: Message) -> Message:
        internals.suspend(self.scheduler)
        if self.receiver.device.type == "cuda":
            torch.cuda.synchronize(self.receiver.device)  # A forward pass may still run on another stream.
        return {}

    def _on_proceed(self, message: Message) -> Message:
        if message["version"] is not None:
            internals.record_version(self.scheduler, str(message["version"]))
        if message["run"]:
            internals.proceed(self.scheduler)
        return {}


def worker_of(model: nn.Module) -> Worker:
    if id(model) not in _WORKERS:
        raise SyncError("qrefit's hooks did not see this rank load its model.")
    return _WORKERS[id(model)]
