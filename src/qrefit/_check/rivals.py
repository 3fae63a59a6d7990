"""Rivals: the trainer's model with one systematic fault in its feed-forward blocks.

Where kernels round activations to four bits, the noise is larger than such a fault. But noise has no direction, so
over many tokens a right engine is still nearer to the model, and a wrong one nearer to a rival.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_FEED_FORWARD = re.compile(r"mlp|expert|moe|feed_forward|ffn")
_ROUTED = re.compile(r"\.experts\b")
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
# GELU is very nearly SiLU of 1.7 times the input, over 1.7.
_SHARPNESS = 1.7
_WEAKER = 0.75


@dataclass(frozen=True)
class Rival:
    description: str
    activations: tuple[nn.Module, ...] = ()
    sharpness: float = 1.0
    weakened: tuple[nn.Module, ...] = ()

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self.activations:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args: (args[0] * self.sharpness,)))
                hooks.enter_context(module.register_forward_hook(lambda _, args, output: output / self.sharpness))
            for module in self.weakened:
                hooks.enter_context(module.register_forward_hook(_weaken))
            yield


def _weaken(module: nn.Module, args: Any, output: Any) -> Any:
    return output * _WEAKER if isinstance(output, torch.Tensor) else output


def rivals_of(model: nn.Module) -> Iterator[Rival]:
    """Routed experts and dense blocks have rivals of their own, since different kernels run them."""
    found: dict[str, dict[nn.Module, nn.Module]] = {}
    for path, block in model.named_modules():
        for child in block.children():
            if _FEED_FORWARD.search(path) and type(child).__module__ in _ACTIVATIONS:
                found.setdefault("experts" if _ROUTED.search(path) else "feed-forward blocks", {})[block] = child
    for kind, blocks in found.items():
        activations = tuple(dict.fromkeys(blocks.values()))
        yield Rival(f"a sharper activation function in its {kind}, as GELU is than SiLU", activations, _SHARPNESS)
        yield Rival(f"a softer activation function in its {kind}, or gate and up swapped", activations, 1 / _SHARPNESS)
        yield Rival(f"weaker {kind}, as after a lost scale or under another router", weakened=tuple(blocks))
