"""Rivals: the trainer's model with one systematic fault in its feed-forward blocks.

Where kernels round activations to four bits, the noise is larger than such a fault. But noise has no direction, so
over many tokens a right engine is still nearer to the model, and a wrong one nearer to a rival.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from qrefit._check.reference import replaced

_FEED_FORWARD = re.compile(r"mlp|expert|moe|feed_forward|ffn")
_ROUTED = re.compile(r"\.experts\b")
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
_LAST_MATRICES = ("down_proj", "w2", "fc2")
_GATES = ("gate_proj", "w1")
# GELU is very nearly SiLU of 1.7 times the input, over 1.7.
_SHARPNESS = 1.7
_WEAKER = 0.75


@dataclass(frozen=True)
class Rival:
    """A wrong model to compare an engine with.

    In `blocks`, the activation function `f(x)` becomes `f(sharpness * x) / sharpness`, or the result is weakened.
    """

    description: str
    blocks: tuple[nn.Module, ...]
    sharpness: float | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self.sharpness is None:
                for block in self.blocks:
                    _scale_output(block, _WEAKER, undo)
            else:
                # Blocks may share one activation module.
                for block in {_activation(block) or block: block for block in self.blocks}.values():
                    _sharpen(block, self.sharpness, undo)
            yield


def _scale_output(module: nn.Module, factor: float, undo: ExitStack) -> None:
    def scaled(module: nn.Module, args: Any, output: Any) -> Any:
        return output * factor if isinstance(output, torch.Tensor) else output

    undo.enter_context(module.register_forward_hook(scaled))


def _sharpened(function: Any, sharpness: float, x: torch.Tensor) -> Any:
    return function(x * sharpness) / sharpness


def _sharpen(block: nn.Module, sharpness: float, undo: ExitStack) -> None:
    if activation := _activation(block):
        undo.enter_context(activation.register_forward_pre_hook(lambda _, args: (args[0] * sharpness,)))
        _scale_output(activation, 1 / sharpness, undo)
    elif function := vars(block).get("act_fn"):
        undo.enter_context(replaced(block, "act_fn", partial(_sharpened, function, sharpness)))
    elif gate := _gate(block):  # A fused kernel applies the function, and all that follows it is linear.
        _scale_output(gate, sharpness, undo)
        _scale_output(block, 1 / sharpness, undo)


def _activation(block: nn.Module) -> nn.Module | None:
    return next((child for child in block.children() if type(child).__module__ in _ACTIVATIONS), None)


def _gate(block: nn.Module) -> nn.Module | None:
    return next((block._modules[name] for name in _GATES if name in block._modules), None)


def rivals_of(model: nn.Module) -> Iterator[Rival]:
    """Routed experts and dense blocks have rivals of their own, since different kernels run them."""
    found: dict[str, list[nn.Module]] = {}
    for path, block in model.named_modules():
        if _FEED_FORWARD.search(path) and (_activation(block) or any(hasattr(block, n) for n in _LAST_MATRICES)):
            found.setdefault("experts" if _ROUTED.search(path) else "feed-forward blocks", []).append(block)
    for kind, blocks in found.items():
        yield Rival(f"weaker {kind}, as after a lost scale or under another router", tuple(blocks))
        if known := tuple(each for each in blocks if _activation(each) or vars(each).get("act_fn") or _gate(each)):
            yield Rival(f"a sharper activation function in its {kind}, as GELU is than SiLU", known, _SHARPNESS)
            yield Rival(f"a softer activation function in its {kind}, or gate and up swapped", known, 1 / _SHARPNESS)
        else:
            warnings.warn(
                f"The check finds no activation function in the model's {kind} ({type(blocks[0]).__name__}). It sees "
                "another one in the engine only if that moves the results further than rounding does.",
                stacklevel=5,
            )
