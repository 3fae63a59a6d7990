"""Acts when a module is imported, so that a process that never needs it does not pay for it."""

import importlib.abc
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Before = Mapping[str, Callable[[], None]]
After = Mapping[str, Callable[[Any], None]]


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, before: Before, after: After) -> None:
        self._before, self._after = before, after

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._before and name not in self._after:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._before.get(name), self._after.get(name))
        return spec


class _Loader(importlib.abc.Loader):
    """Stands in for one import. The real loader may serve other modules too, so it is not changed."""

    def __init__(self, loader: Any, before: Callable[[], None] | None, after: Callable[[Any], None] | None) -> None:
        self._loader, self._before, self._after = loader, before, after

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        if self._before:
            self._before()
        self._loader.exec_module(module)
        if self._after:
            self._after(module)


def watch(before: Before, after: After) -> None:
    """Calls each function before or after the module of that name runs. One that has already run counts as after."""
    sys.meta_path.insert(0, _Watcher(before, after))
    for name, action in after.items():
        if name in sys.modules:
            action(sys.modules[name])
