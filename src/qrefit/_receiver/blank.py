"""A model's state between construction and loading, recorded so that any module can be put back into it.

The record keeps shapes, classes, loaders and flags, but no weight's memory.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qrefit._receiver.census import MAX_DEPTH, address, attributes, bits, has_bytes, is_helper, slots, view, walk, whole

_SMALL = 1 << 20
_CONTAINERS = (dict, list, tuple, set)


@dataclass(frozen=True, eq=False, slots=True)
class Seed:
    """One storage as it was constructed. Loaders leave parts of some untouched: padding, default scales."""

    nbytes: int
    device: torch.device
    contents: torch.Tensor  # One element to repeat, or all the bytes.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Seed":
        raw = whole(tensor)
        elements = raw.view(bits(tensor).dtype) if len(raw) % tensor.element_size() == 0 else raw
        first, sample = elements[:1], elements[:: len(elements) // 64 + 1]
        if len(raw) <= _SMALL:
            contents = (first if bool((elements == first).all()) else raw).to("cpu", copy=True)
        elif not isinstance(tensor, nn.Parameter):
            contents = raw  # A large table, such as the rotary one, stays live anyway.
        elif bool(first != 0) and bool((sample == first).all()):
            contents = first.to("cpu", copy=True)
        else:
            contents = torch.zeros(1, dtype=torch.uint8, device="cpu")
        return cls(len(raw), raw.device, contents)

    def allocate(self) -> torch.Tensor:
        return torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)

    def fill(self, storage: torch.Tensor) -> torch.Tensor:
        if len(self.contents) == 1:
            storage.view(self.contents.dtype).fill_(self.contents.item())
        else:
            storage.copy_(self.contents)
        return storage

    def fresh(self) -> torch.Tensor:
        return self.fill(self.allocate())


@dataclass(frozen=True, eq=False, slots=True)
class _BlankTensor:
    seed: Seed
    kind: type
    geometry: tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]
    state: dict[str, Any]


def _transform(value: Any, leaf: Callable[[Any], Any], depth: int = 0) -> Any:
    """Copies nested built-in containers, which loaders change in place, with `leaf` applied to what they hold."""
    if type(value) not in _CONTAINERS or depth == MAX_DEPTH:
        return leaf(value)
    if type(value) is dict:
        return {key: _transform(item, leaf, depth + 1) for key, item in value.items()}
    if len(value) > 16 and isinstance(next(iter(value)), (str, int, float)):
        return type(value)(value)
    return type(value)(_transform(item, leaf, depth + 1) for item in value)


def _assign(holder: Any, state: dict[str, Any]) -> None:
    names = slots(holder.__class__)
    for name in names:
        if name not in state and hasattr(holder, name):
            object.__delattr__(holder, name)
        elif name in state and getattr(holder, name, _assign) is not state[name]:
            object.__setattr__(holder, name, state[name])
    if hasattr(holder, "__dict__"):
        # Never empty, not even for a moment: another thread may be reading a shared object.
        own = vars(holder)
        own.update({key: value for key, value in state.items() if key not in names} if names else state)
        for key in own.keys() - state.keys():
            del own[key]


def _outline(state: Any) -> Any:
    return _transform(state, lambda value: value if isinstance(value, (str, int, type(None))) else id(value))


class Blank:
    """A record of a model's modules as they were before any weight was loaded.

    Make one right after the model is constructed, and `settle` it after the cold load.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self._seeds: dict[int, Seed] = {}
        self._tensors: dict[int, _BlankTensor] = {}
        self._states: dict[int, dict[str, Any]] = {}
        self._holders: dict[str, list[object]] = {}
        self.seeds: dict[str, list[Seed]] = {}
        self.dtypes = {name: {p.dtype for p in module.parameters(False)} for name, module in self.modules.items()}
        found = {name: [value for _, value in walk(name, module)] for name, module in self.modules.items()}
        # Parameters go first, so that a storage which also has a plain view is not taken for a table.
        for parameter in model.parameters():
            self._record(parameter)
        for name, values in found.items():
            self.seeds[name] = list(dict.fromkeys(self._record(value).seed for value in values if has_bytes(value)))
            helpers = {id(value): value for value in values if is_helper(value.__class__)}
            self._holders[name] = [self.modules[name], *helpers.values()]
            for holder in self._holders[name]:
                if id(holder) not in self._states:
                    self._states[id(holder)] = _transform(attributes(holder), self._record)
        self._seeds.clear()
        self._tensors.clear()

    def _record(self, value: Any) -> Any:
        if not has_bytes(value):
            return value
        if id(value) not in self._tensors:
            if address(value) not in self._seeds:
                self._seeds[address(value)] = Seed.of(value)
            geometry = value.dtype, value.storage_offset() * value.element_size(), tuple(value.shape), value.stride()
            record = self._tensors[id(value)] = _BlankTensor(self._seeds[address(value)], type(value), geometry, {})
            record.state.update(_transform(vars(value), self._record))
        return self._tensors[id(value)]

    def settle(self) -> None:
        """Forgets helper objects that hold no tensor and that the load left alone: configurations, process groups."""
        idle: dict[int, bool] = {}
        for holders in self._holders.values():
            for holder in holders[1:]:
                if id(holder) not in idle:
                    idle[id(holder)] = _outline(self._states[id(holder)]) == _outline(attributes(holder))
            holders[1:] = [holder for holder in holders[1:] if not idle[id(holder)]]
        self._states = {key: state for key, state in self._states.items() if not idle.get(key)}

    @contextmanager
    def staged(
        self, names: Iterable[str], storage_for: Callable[[Seed], torch.Tensor], above: Iterable[str] = ()
    ) -> Iterator[None]:
        """Makes these modules blank, on the storages given, and puts their original objects back afterwards.

        Modules `above` them only lose what they gained since construction, such as a cached table of parameters, or a
        wrapper around a child, through which a loader would reach live storage.
        """
        made: dict[_BlankTensor, torch.Tensor] = {}

        def build(value: Any) -> Any:
            if type(value) is not _BlankTensor:
                return value
            if value not in made:
                data = view(storage_for(value.seed), *value.geometry)
                made[value] = data if value.kind is torch.Tensor else torch.Tensor._make_subclass(value.kind, data)
                vars(made[value]).update(_transform(value.state, build))
            return made[value]

        holders = {id(holder): holder for name in names for holder in self._holders[name]}
        parents = [self.modules[name] for name in above]
        originals = [(holder, attributes(holder)) for holder in (*holders.values(), *parents)]
        try:
            for holder, state in originals:
                blank = self._states[id(holder)]
                if id(holder) in holders:
                    _assign(holder, _transform(blank, build))
                else:
                    children = {"_modules": state["_modules"] | blank["_modules"]}
                    _assign(holder, {key: value for key, value in state.items() if key in blank} | children)
            yield
        finally:
            try:
                _restore(originals)
            except KeyboardInterrupt:
                _restore(originals)
                raise
            # `build` refers to itself, so only the garbage collector would free the staging that it can reach.
            made.clear()
            storage_for = Seed.fresh


def _restore(originals: list[tuple[object, dict[str, Any]]]) -> None:
    for holder, state in originals:
        _assign(holder, state)
