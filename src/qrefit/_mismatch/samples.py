"""What a rollout engine sampled, and how a model's choice of experts is recorded."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

_EXPERTS = re.compile(r".*?\.(\d+)\.(?:.*\.)?experts")


@dataclass(frozen=True)
class Sample:
    """One sequence, as one side sees it."""

    prompt: list[int]
    tokens: list[int]
    logprobs: torch.Tensor  # Of `tokens`.
    # For each routed layer, by its number: `[tokens, k]`, the experts of the position that predicted each token.
    experts: dict[int, torch.Tensor]


@dataclass(frozen=True)
class Sampling:
    """What every engine is asked for. The temperature is 1 and nothing is cut off, as k3 assumes."""

    prompts: Sequence[list[int]]  # One for each sequence.
    max_tokens: int
    stop_tokens: Sequence[int] = ()
    batch_size: int = 64
    seed: int = 0

    def batches(self) -> Iterator[Sequence[list[int]]]:
        for start in range(0, len(self.prompts), self.batch_size):
            yield self.prompts[start : start + self.batch_size]


@contextmanager
def recorded_routing(model: nn.Module) -> Iterator[dict[int, torch.Tensor]]:
    """Holds each routed layer's `[batch * length, k]` experts in the latest forward pass."""
    latest: dict[int, torch.Tensor] = {}

    def record(layer: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and value.ndim == 2 and not value.is_floating_point():
                latest[layer] = value.to(torch.int16)

    hooks = [
        module.register_forward_pre_hook(partial(record, int(match[1])), with_kwargs=True)
        for name, module in model.named_modules()
        if (match := _EXPERTS.fullmatch(name))
    ]
    try:
        yield latest
    finally:
        for hook in hooks:
            hook.remove()
