"""The conversions that transformers applies as it loads a checkpoint, run backwards."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from qrefit._manifest import naming
from qrefit._manifest.entry import EXPERT

_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class Stored(NamedTuple):
    """How a checkpoint holds one of a model's tensors."""

    names: list[str]  # One name, or for experts that it holds one by one, a template for each projection.
    rearranged: bool = False  # Then `names` only tells which of the model's tensors go together.
    either_way: bool = False  # It is a stack of experts that may be stored transposed.


class Rows(NamedTuple):
    """A run of rows of one of a checkpoint's matrices."""

    name: str
    start: int
    stop: int


class CheckpointNames:
    """Works on names alone."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._converters, self._renamings = [], []
        for conversion in reversed(get_model_conversion_mapping(model, add_legacy=False)):
            if hasattr(conversion, "operations"):
                self._converters.append((conversion.operations, conversion.reverse_transform()))
            elif type(conversion).__name__ != "PrefixChange":  # A prefix that checkpoints may or may not have.
                self._renamings.append(conversion.reverse_transform())

    def __call__(self, name: str) -> Stored:
        stored = Stored([name])
        for operations, converter in self._converters:
            converted, matched = converter.rename_source_key(name)
            if matched is None:
                continue
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in operations]
            targets = converter.target_patterns
            if steps in _STACKING:
                stored = Stored([converted.replace(targets[0], target).replace("*", EXPERT) for target in targets])
            elif len(steps) == 1 and getattr(operations[0], "check_dims", False) and naming.stacked_members(name):
                stored = Stored([name], either_way=True)
            else:
                return Stored([converted], rearranged=True)
            break
        names = stored.names
        for renaming in self._renamings:
            names = [renaming.rename_source_key(name)[0] for name in names]
        return stored._replace(names=names)


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """Tensors of a model that transformers makes together, by splitting, joining or permuting a checkpoint's."""

    model: Any  # Without weights.
    shapes: dict[str, torch.Size]  # Of the model's tensors.

    def undo(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The checkpoint's tensors, from all of the model's."""
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self.model, {name: tensors[name].detach() for name in self.shapes}))

    @cached_property
    def rows(self) -> dict[str, list[Rows]]:
        """The rows of the checkpoint's matrices that make each of the model's. Empty unless whole runs move."""
        stored, sizes = self.stored_shapes, [shape[0] for shape in self.shapes.values()]
        if (
            len({shape[1:] for shape in (*self.shapes.values(), *stored.values())}) > 1
            or len(next(iter(stored.values()))) != 2
        ):
            return {}
        numbers = torch.arange(sum(sizes), device="cpu")[:, None].split(sizes)
        try:
            moved = self.undo(dict(zip(self.shapes, numbers, strict=True)))
        except RuntimeError:  # Its steps need the true width.
            return {}
        if any(each.shape != (stored[name][0], 1) for name, each in moved.items()):
            return {}
        places = {row: (name, at) for name, each in moved.items() for at, row in enumerate(each.flatten().tolist())}
        found: dict[str, list[Rows]] = {}
        for own, each in zip(self.shapes, numbers, strict=True):
            origins = [places.get(row, ("", 0)) for row in each.flatten().tolist()]
            for name, run in itertools.groupby(origins, key=lambda origin: origin[0]):
                rows = [at for _, at in run]
                if not name or rows != list(range(rows[0], rows[0] + len(rows))):
                    return {}
                found.setdefault(own, []).append(Rows(name, rows[0], rows[-1] + 1))
        return found

    def stacked_rows(self, parts: int) -> list[tuple[str, range]]:
        """Where the checkpoint has each of the equal parts of the rows of one stack. Empty unless only rows move."""
        [(name, (_, rows, _))] = self.shapes.items()
        numbers = torch.arange(4 * rows, device="cpu").view(2, rows, 2)
        try:
            moved = self.undo({name: numbers})
        except RuntimeError:  # Its steps need the true shape.
            return []
        found = []
        for part, (stored, each) in itertools.product(numbers.chunk(parts, 1), moved.items()):
            if each.ndim == 3 and (places := torch.isin(each[0, :, 0], part).nonzero().flatten().tolist()):
                step = places[1] - places[0] if places[1:] else 1
                if not torch.equal(each[:, places[0] : places[-1] + 1 : step], part):
                    return []
                found.append((stored, range(places[0], places[-1] + 1, step)))
        return found if len(found) == parts else []

    @cached_property
    def stored_shapes(self) -> dict[str, torch.Size]:
        with torch.device("meta"):
            stored = self.undo({name: torch.empty(shape) for name, shape in self.shapes.items()})
        return {name: tensor.shape for name, tensor in stored.items()}
