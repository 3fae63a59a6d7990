"""Keeps *late* tensors fresh: those that an engine derives from weights after its cold load, as in a forward pass.

No load makes them, so no rebuild does. Before an attempt writes anything, a late tensor still agrees with the weights
that it came from, and comparing values shows how: it is some of them cast, reshaped, transposed or joined.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import attrgetter, is_

import torch
from torch import nn

from qrefit._errors import SyncError
from qrefit._receiver.census import Path, address, bits, dotted, fetch, has_bytes, same, take_census

_MAX_PADDING = 4
_buffers = attrgetter("_buffers")


@dataclass(frozen=True, slots=True)
class _Piece:
    """A parameter, as part of a late tensor."""

    name: str  # From the model.
    parameter: torch.Tensor
    transposed: bool

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        data = self.parameter.data
        return (data.mT if self.transposed else data).to(dtype).flatten()


class LateTensors:
    """A model's late tensors, each with the weights that it is made of.

    `early` are the paths of the tensors that the cold load left.
    """

    def __init__(self, modules: Mapping[str, nn.Module], early: Collection[Path]) -> None:
        self._modules = modules
        self._seen = set(early)
        self._searched: list[type] = []
        self._placeholders: list[Path] = []  # Empty tensors, which a late one may replace.
        self._pieces: dict[Path, list[_Piece]] = {}

    def add(self, early: Collection[Path]) -> None:
        """For modules that have joined the others."""
        self._seen.update(early)

    def find(self, written: Collection[int]) -> None:
        """Call before the first write. `written` are the addresses of the storages that a sync writes."""
        kinds = self._kinds()
        if kinds == self._searched and not any(has_bytes(fetch(self._modules[p[0]], p)) for p in self._placeholders):
            return
        self._searched, self._placeholders = [], []
        for path, tensor in self._unseen():
            if not has_bytes(tensor):
                self._placeholders.append(path)
                continue
            if tensor.is_floating_point() and address(tensor) not in written:
                self._explain(path, tensor, written)
            self._seen.add(path)
        self._searched = kinds

    def _kinds(self) -> list[type]:
        """The type of all that the modules hold. While these stay the same, only a placeholder can be new.

        Every sync asks while the engine is paused, so no loop here runs in Python.
        """
        modules = self._modules.values()
        held = list(chain.from_iterable(map(dict.values, chain(map(vars, modules), map(_buffers, modules)))))
        kinds = list(map(type, held))
        return kinds + list(map(type, chain.from_iterable(compress(held, map(is_, kinds, repeat(tuple))))))

    def _explain(self, path: Path, tensor: torch.Tensor, written: Collection[int]) -> None:
        nearby = list(self._near(path[0], tensor))
        changing = [piece for piece in nearby if address(piece.parameter) in written]
        # What is far larger than the weights around it, such as a KV cache, is not made of them.
        if not changing or tensor.numel() > _MAX_PADDING * sum(piece.parameter.numel() for piece in nearby):
            return
        if pieces := _tile(path, tensor, nearby):
            self._pieces[path] = pieces
        else:
            _refuse_rearranged(path, tensor, changing)

    def refresh(self) -> None:
        """Writes each at its address, which a captured graph may hold."""
        for _, tensor, expected in self._expected():
            bits(tensor).copy_(bits(expected))

    def differences(self) -> list[str]:
        return [dotted(path) for path, tensor, expected in self._expected() if not same(tensor.contiguous(), expected)]

    def _expected(self) -> Iterator[tuple[Path, torch.Tensor, torch.Tensor]]:
        for path, pieces in self._pieces.items():
            if has_bytes(tensor := fetch(self._modules[path[0]], path)):
                yield path, tensor, torch.cat([piece.values(tensor.dtype) for piece in pieces]).view(tensor.shape)

    def _unseen(self) -> Iterator[tuple[Path, torch.Tensor]]:
        """Unlike a census, this looks only at what modules hold themselves."""
        for name, module in self._modules.items():
            for key, value in (*module._buffers.items(), *vars(module).items()):
                held: list[tuple[Path, torch.Tensor]]
                if type(value) is tuple:
                    held = [((name, key, index), item) for index, item in enumerate(value)]
                elif isinstance(value, torch.Tensor):
                    held = [((name, key), value)]
                else:
                    continue
                tensors = ((path, item) for path, item in held if isinstance(item, torch.Tensor))
                yield from ((path, item) for path, item in tensors if path not in self._seen)

    def _near(self, name: str, tensor: torch.Tensor) -> Iterator[_Piece]:
        """The parameters under the module's parent that the tensor has room for."""
        parent = name.rpartition(".")[0]
        for key, parameter in self._modules[parent].named_parameters(parent):
            fits = has_bytes(parameter) and parameter.numel() <= tensor.numel() and parameter.device == tensor.device
            if fits and parameter.is_floating_point():
                yield _Piece(key, parameter, transposed=False)
                if parameter.ndim > 1 and 1 not in parameter.shape[-2:]:
                    yield _Piece(key, parameter, transposed=True)


def _tile(path: Path, tensor: torch.Tensor, nearby: list[_Piece]) -> list[_Piece]:
    """The pieces that make up the tensor from end to end. Empty if there are none."""
    rest, pieces, ambiguous = tensor.flatten(), list[_Piece](), None
    while len(rest):
        unused = [piece for piece in nearby if all(piece.name != used.name for used in pieces)]
        # A transposed matrix that is symmetric, such as one of zeros, is the matrix itself.
        matches = {piece.name: piece for piece in reversed(unused) if _begins(rest, piece)}
        if not matches:
            return []
        longest = max(piece.parameter.numel() for piece in matches.values())
        best = [piece for piece in matches.values() if piece.parameter.numel() == longest]
        best = [piece for piece in best if piece.name.rpartition(".")[0] == path[0]] or best
        if len(best) > 1:
            ambiguous = best
        pieces.append(best[0])
        rest = rest[longest:]
    if ambiguous:
        raise SyncError(
            f"The engine keeps {dotted(path)} as a copy of {ambiguous[0].name} or of {ambiguous[1].name}, which are "
            "equal now, so a refit cannot tell which to follow. Start the engine with load_format='dummy'."
        )
    return pieces


def _begins(flat: torch.Tensor, piece: _Piece) -> bool:
    size = piece.parameter.numel()
    return size <= len(flat) and torch.equal(bits(flat[:size]), bits(piece.values(flat.dtype)))


def _refuse_rearranged(path: Path, tensor: torch.Tensor, nearby: list[_Piece]) -> None:
    """A parameter's values in another order, with or without padding, have the parameter's sum of magnitudes."""

    def total(values: torch.Tensor) -> float:
        return float(values.float().abs().sum(dtype=torch.float64))

    candidates = [
        piece for piece in nearby if not piece.transposed and _MAX_PADDING * piece.parameter.numel() >= tensor.numel()
    ]
    own = total(tensor) if candidates else 0
    for piece in candidates:
        values = piece.values(tensor.dtype).float()
        if abs(total(values) - own) < 1e-12 * own and bool(values.amin() != values.amax()):
            raise SyncError(
                f"The engine keeps {dotted(path)} as a rearranged copy of {piece.name}, made after loading, which a "
                "refit would leave stale. Choose a back end that makes no such copy."
            )


def repeat_in_place(module: nn.Module, derive: Callable[[], None]) -> None:
    """Runs the engine's own step that makes late tensors under a module, and moves the results to their old places."""
    states = [(each, dict(vars(each)), dict(each._modules)) for each in module.modules()]
    data = [(parameter, parameter.data) for parameter in module.parameters()]
    old = take_census(dict(module.named_modules())).tensors
    try:
        derive()
        new = take_census(dict(module.named_modules())).tensors
    finally:
        for each, state, children in states:
            vars(each).update(state)
            each._modules.update(children)
        for parameter, tensor in data:
            parameter.data = tensor
    for path, tensor in old.items():
        if new[path].data_ptr() != tensor.data_ptr():
            bits(tensor).copy_(bits(new[path]))
