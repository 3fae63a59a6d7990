"""Lets an operator in a compiled graph reach an object that changes between calls."""

import itertools
import weakref
from typing import Any

import torch

_NUMBERS = itertools.count()
_OBJECTS: weakref.WeakValueDictionary[int, "Handled"] = weakref.WeakValueDictionary()


class Handled:
    """The graph gets `handle` as an input, so one graph serves every layer and every state."""

    def __init__(self) -> None:
        number = next(_NUMBERS)
        _OBJECTS[number] = self
        # It has a dimension because Inductor may move a scalar to the GPU, from which reading it would wait.
        with torch.inference_mode(False):
            self.handle = torch.tensor([number], device="cpu")


def behind(handle: torch.Tensor) -> Any:
    """None if the object is gone, as when QAT has been switched between a forward pass and its backward pass."""
    return _OBJECTS.get(int(handle))
