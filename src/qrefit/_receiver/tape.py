"""Records the PyTorch operations that follow from some storages, so that they can be repeated without the rest."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from qrefit._receiver.census import address, has_bytes, whole
from qrefit._receiver.layer import Tape, TapeStep, TapeView
from qrefit._receiver.trace import Watch


class Taint(Watch):
    """Follows which of the numbered `inputs` each storage derives from, as far as PyTorch's operations show."""

    def __init__(self, inputs: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.sources = {address(storage): {number} for number, storage in inputs.items()}
        self.read_as_numbers: set[int] = set()  # Inputs that left PyTorch as more than a yes or a no.
        self._alive = list(inputs.values())  # So that no address is used twice.

    def saw(self, func: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], result: Any) -> None:
        sources = set[int]().union(*(self.sources.get(address(operand), ()) for operand in operands))
        if not sources:
            return
        if type(result) in (int, float):
            self.read_as_numbers |= sources
        for tensor in filter(has_bytes, tree_leaves(result)):
            self.sources[address(tensor)] = sources
            self._alive.append(tensor)


class Recorder(Watch):
    """Makes the tape for the numbered `inputs`. All else that its operations read is taken to be constant."""

    def __init__(self, inputs: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.numbers = {address(storage): number for number, storage in inputs.items()}
        self.tape = Tape([], {})
        self._alive = list(inputs.values())

    def _number(self, tensor: torch.Tensor) -> int:
        self._alive.append(tensor)
        return self.numbers.setdefault(address(tensor), -len(self._alive))

    def _recorded(self, tensor: torch.Tensor) -> Any:
        return TapeView(self.numbers[address(tensor)], tensor) if address(tensor) in self.numbers else tensor.clone()

    def saw(self, func: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], result: Any) -> None:
        if not any(address(operand) in self.numbers for operand in operands):
            return
        results = list(filter(has_bytes, tree_leaves(result)))
        for tensor in results if func._schema.is_mutable else ():
            if address(tensor) not in self.numbers:
                # Too late for what was overwritten, which matters only if the operation also read it.
                self.tape.initial[self._number(tensor)] = whole(tensor).clone()
        arguments = tree_map_only(torch.Tensor, self._recorded, (args, kwargs))
        answer = result if isinstance(result, (bool, int, float)) else None
        self.tape.steps.append(TapeStep(func, arguments, list(map(self._number, results)), answer))
