"""What a trainer rank has in place of the framework's weight updater."""

import functools
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qrefit.integrations._slimelike.framework import Framework, Shards
from qrefit.integrations._slimelike.refitter import Refitter


def install(framework: Framework) -> None:
    """Call it in each rank, before the actor has built its updater."""
    framework.replace_updaters(functools.partial(Updater, framework))


class Updater:
    """Counts versions, and gives a `Refitter` the policy's weights. Its public names are those that the actors use."""

    def __init__(
        self,
        framework: Framework,
        args: Namespace,
        model: Sequence[torch.nn.Module],
        weights_getter: Callable[[], Shards],
        *,
        model_name: str,
        **for_own_quantizers_and_lora: Any,
    ) -> None:
        self.weight_version = 0
        self._refitter = Refitter(framework, args, model)
        self._shards = lambda: framework.shards(args, model, weights_getter())
        self._convert = framework.converter(args, model, model_name)
        self._is_connected = False

    def is_rollout_engines_fresh(self) -> bool:
        return self._is_connected

    def connect_rollout_engines(
        self, engines: Sequence[Any], lock: Any, *, engine_gpu_offsets: Sequence[int], **layouts: Any
    ) -> None:
        self._refitter.connect(engines, engine_gpu_offsets)
        self._is_connected = True

    def update_weights(self) -> None:
        self._refitter.update(self._convert(self._shards()), self.weight_version + 1)
        self.weight_version += 1

    def pop_metrics(self) -> dict[str, float]:
        return self._refitter.pop_metrics()
