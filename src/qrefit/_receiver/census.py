"""Finds every tensor reachable from a module, and sees it as bytes in a storage, apart from the engine's wrappers.

That takes in parameters, buffers, plain attributes and those of the module's helper objects.
"""

import enum
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

# A module's name, then the attributes, keys and indices that lead from it to a value.
Path = tuple[Any, ...]

MAX_DEPTH = 6
_FOREIGN = sys.stdlib_module_names | {"torch", "transformers", "triton", "numpy", "tokenizers", "zmq"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SCALARS = (str, int, float, type(None))


@functools.cache
def is_helper(kind: Any) -> bool:
    """Whether objects of this class may hold tensors for a module, as a quantization method does."""
    if issubclass(kind, (nn.Module, torch.Tensor, enum.Enum, type, tuple, list, dict, set)):
        return False
    return kind is types.SimpleNamespace or str(kind.__module__).partition(".")[0] not in _FOREIGN


@functools.cache
def slots(kind: Any) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    names = (name for name, member in members if isinstance(member, types.MemberDescriptorType))
    return tuple(name for name in names if not name.startswith("__"))


def attributes(holder: Any) -> dict[str, Any]:
    """A shallow copy of an object's state."""
    state = dict(getattr(holder, "__dict__", ()))
    state.update((name, getattr(holder, name)) for name in slots(holder.__class__) if hasattr(holder, name))
    return state


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple)):
        # Ignore lists hold thousands of names, and every quantized module can reach one.
        return () if len(value) > 16 and isinstance(value[0], (str, int, float)) else enumerate(value)
    if isinstance(value, torch.Tensor):
        return vars(value).items()
    if isinstance(value, functools.partial):
        return ("args", value.args), ("keywords", value.keywords)
    return attributes(value).items() if is_helper(value.__class__) else ()


def walk(name: str, module: nn.Module) -> Iterator[tuple[Path, Any]]:
    """Each value that this module holds, short of its child modules."""
    own = [item for item in vars(module).items() if item[0] not in _MODULE_INTERNALS]
    level: list[tuple[Path, Any]]
    level = [((name, key), value) for key, value in (*module._parameters.items(), *module._buffers.items(), *own)]
    seen: set[int] = set()
    for _ in range(MAX_DEPTH):
        yield from level
        deeper: list[tuple[Path, Any]] = []
        for path, value in level:
            if not isinstance(value, _SCALARS) and id(value) not in seen:
                seen.add(id(value))
                deeper += [((*path, key), child) for key, child in _children(value)]
        level = deeper


def address(tensor: torch.Tensor) -> int:
    """Identifies the storage behind a tensor, for as long as that storage lives."""
    return tensor.untyped_storage().data_ptr()


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All the bytes of a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def view(
    base: torch.Tensor, dtype: torch.dtype, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    """A view that starts `offset` bytes into `base`."""
    start = base.storage_offset() * base.element_size() + offset
    if start % dtype.itemsize:
        raise ValueError(f"a view of {dtype} cannot start at byte {start} of its storage")
    blank = torch.empty(0, dtype=dtype, device=base.device)
    return blank.set_(base.untyped_storage(), start // dtype.itemsize, shape, stride)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which can be written whatever its owner's flags, and compared despite NaN."""
    shape = tuple(min(size, 1) if step == 0 else size for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return view(tensor, _INTEGERS.get(tensor.element_size(), tensor.dtype), 0, shape, tensor.stride())


def layout(tensor: torch.Tensor) -> tuple[object, ...]:
    """What a captured kernel assumes about a tensor, apart from its address."""
    stride = tuple(step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tuple(tensor.shape), tensor.dtype, stride, tensor.device.type


def same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return layout(first) == layout(second) and torch.equal(bits(first), bits(second))


def has_bytes(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta and value.numel() > 0


def fetch(module: nn.Module, path: Path) -> Any:
    """What now stands at a path from its module, or None."""
    value: Any = module
    try:
        for step in path[1:]:
            value = value[step] if isinstance(value, (dict, list, tuple)) else getattr(value, step)
    except (LookupError, AttributeError, TypeError):
        return None
    return value


def dotted(path: Path) -> str:
    return ".".join(map(str, path)).lstrip(".")


@dataclass(slots=True)
class Census:
    """The tensors of some modules, and the numbers and flags that a captured graph may have baked in."""

    tensors: dict[Path, torch.Tensor] = field(default_factory=dict)
    constants: dict[Path, float | bool] = field(default_factory=dict)


def take_census(modules: Mapping[str, nn.Module]) -> Census:
    census = Census()
    for name, module in modules.items():
        for path, value in walk(name, module):
            if isinstance(value, (float, bool)):
                census.constants[path] = value
            elif has_bytes(value):
                # Engines rebind `.data`, which would change what an earlier census shows.
                census.tensors[path] = value.data
    return census
