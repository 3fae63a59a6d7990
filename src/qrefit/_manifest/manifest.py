"""The list of tensors that trainer and engine agree on."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import nn

from qrefit._errors import RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest import naming
from qrefit._manifest.architecture import (
    Splits,
    UnknownArchitecture,
    compute_dtype,
    from_model,
    is_known_type,
    meta_model,
)
from qrefit._manifest.choice import apply_recipe, quantizes_stack, stores_inputs, summary
from qrefit._manifest.entry import Entry, Piece, Source
from qrefit._manifest.inventory import (
    COMPUTED,
    InMemory,
    Inventory,
    Shapes,
    from_shapes,
    has_only_wide_weights,
    widened,
)
from qrefit._manifest.locate import checkpoint_shapes, model_class, model_config, stored_quantized
from qrefit._recipe import Recipe
from qrefit._recipe.activations import Activations, checked_activations

_VERSION = 1
# What the two sides must agree on, besides the names and their order.
_AGREED = ("shape", "dtype", "count", "format", "rule", "activations", "group", "frozen")


@dataclass(frozen=True, eq=False, repr=False)
class Manifest:
    """Every tensor of a model with its format, a layer's entries side by side. Those of a draft come last."""

    entries: tuple[Entry, ...]
    recipe: Recipe
    config: dict[str, Any] | None = None
    tied: dict[str, tuple[int, ...]] = field(default_factory=dict)
    extras: tuple[str, ...] = COMPUTED
    stacked: tuple[str, ...] = ()
    # None in a manifest from another process, which may have another version of transformers. See `in_memory`.
    memory: InMemory | None = None
    origins: dict[str, str] = field(default_factory=dict)
    # In an engine's manifest, what its kernels do with activations. `recipe` says only what it was launched with.
    kernels: Activations | None = None
    stored: frozenset[str] = frozenset()  # As in Chooser.
    # Those patterns of the recipe's `ignore` that an engine has added since it cannot serve them, with its reasons.
    wide: dict[str, str] = field(default_factory=dict)

    @classmethod
    def resolve(
        cls, model: Any, recipe: Recipe, *, revision: str | None = None, config: dict[str, Any] | None = None
    ) -> "Manifest":
        """`model` is a hub id, a folder, a configuration or a transformers model. No weights are read.

        `revision` is a hub model's. `config` takes the place of the model's own `config.json`.
        """
        config = model_config(model if config is None else config, revision)
        stored = stored_quantized(model, config, getattr(recipe, "linear", None))
        stored |= getattr(recipe, "_stored", frozenset())
        found = _inventory(model, config, revision, stored, partial(quantizes_stack, recipe))
        entries = apply_recipe(found.entries, recipe, found.tied, found.extras, stored)
        names = found.tied, found.extras, found.stacked, found.memory, found.origins
        return cls(entries, recipe, config, *names, stored=stored)

    def with_recipe(self, recipe: Recipe) -> "Manifest":
        """The same model under another recipe. `served_recipe` stores what `recipe` does, and has its digest."""
        entries = apply_recipe(self.own, recipe, self.tied, self.extras, self.stored)
        if recipe.activations == self.kernels:
            entries = tuple(replace(e, activations=stores_inputs(self.recipe, e.format)) for e in entries)
        return replace(self, entries=entries + self.draft, recipe=recipe, kernels=None)

    def keeping_wide(self, wide: Mapping[str, str]) -> "Manifest":
        """The same without a format for the layers that these patterns match, each for the reason given."""
        if not wide:
            return self
        fitted = self.with_recipe(self.recipe._ignoring(list(wide)))
        reasons = {f"ignored by {pattern}": reason for pattern, reason in wide.items()}
        entries = tuple(replace(entry, reason=reasons.get(entry.reason, entry.reason)) for entry in fitted.entries)
        return replace(fitted, entries=entries, wide=self.wide | dict(wide), kernels=self.kernels)

    @cached_property
    def own(self) -> tuple[Entry, ...]:
        """The entries of the model itself."""
        return tuple(entry for entry in self.entries if not entry.is_draft)

    @property
    def draft(self) -> tuple[Entry, ...]:
        return self.entries[len(self.own) :]

    @cached_property
    def served_recipe(self) -> Recipe:
        """The recipe under which QAT computes as the engine's kernels do."""
        recipe = self.recipe if self.kernels is None else self.recipe._with_activations(self.kernels)
        return recipe._with_stored(self.stored)

    @cached_property
    def digest(self) -> str:
        """Of the model itself, so that a trainer need not know of a draft."""
        return _digest(self.own)

    @cached_property
    def draft_digest(self) -> str | None:
        return _digest(self.draft) if self.draft else None

    @cached_property
    def layers(self) -> dict[str, range]:
        """The indices of each layer's entries."""
        layers: dict[str, range] = {}
        for index, entry in enumerate(self.entries):
            layers[entry.layer] = range(layers[entry.layer].start if entry.layer in layers else index, index + 1)
        return layers

    @cached_property
    def sources(self) -> dict[str, Source]:
        """Every name that a trainer may use: the checkpoint's and the model's, separate and stacked, tied copies."""
        sources = {name: Source(torch.Size(shape), ()) for name, shape in self.tied.items()}
        indices = {entry.name: index for index, entry in enumerate(self.entries)}
        containers: dict[str, None] = {}
        for index, entry in enumerate(self.entries):
            shape = torch.Size(entry.shape)
            for member in range(entry.count):
                sources[entry.member_name(member)] = Source(shape, (Piece(index, member),))
            if container := naming.experts_of(entry):
                containers[container] = None
        for container in containers:
            for name in naming.stacked_names(container):
                if name not in sources and (stack := self._stack(naming.stacked_members(name), indices)):
                    sources[name] = stack
        for name, (shape, rows) in self.in_memory.restacked.items():
            sources[name] = Source(shape, tuple(Piece(indices[each], 0, shape[0], rows[each]) for each in rows))
        for name, to in self.in_memory.renames.items():
            source = sources.get(to) or self._stack(to.split(), indices)
            if source and to in self.in_memory.transposed:
                sources[name] = source.transposed()
            elif source:
                sources.setdefault(name, source)
        return sources

    def source_of(self, name: str, shape: torch.Size) -> Source | None:
        """`sources`, for a tensor that has this shape."""
        source = self.sources.get(name)
        if source is not None and shape != source.shape and name in self.in_memory.either_way:
            return source.transposed() if shape == source.transposed().shape else source
        return source

    def held_in(self, name: str) -> tuple[tuple[Piece, ...], tuple[int, int] | None]:
        """The entries that a model's tensor holds, and if it holds only a run of one entry's rows, that run.

        Unlike `sources` it covers the matrices that transformers joins or splits as it loads them.
        """
        if name in self.sources:
            return self.sources[name].pieces, None
        rearrangement, own = self.in_memory.rearranged.get(name, (None, name))
        runs = rearrangement.rows.get(own, []) if rearrangement else []
        sources = [self.sources[run.name] for run in runs]
        pieces = tuple(source.pieces[0] for source in sources)
        if all((run.start, run.stop) == (0, sources[0].shape[0]) for run in runs):
            return pieces, None
        return (pieces, runs[0][1:]) if len(runs) == 1 else ((), None)

    @cached_property
    def ties(self) -> dict[str, str]:
        """From every name of a tied copy or its origin to the origin's name in the checkpoint."""
        sides = [*self.origins.items(), *((origin, origin) for origin in self.origins.values())]
        known = {id(self.sources[name]): origin for name, origin in sides if name in self.sources}
        return {name: known[id(source)] for name, source in self.sources.items() if id(source) in known}

    def _stack(self, members: Sequence[str], indices: Mapping[str, int]) -> Source | None:
        if not all(name in indices for name in members):
            return None
        first = self.entries[indices[members[0]]]
        rows, cols = first.shape
        pieces = tuple(
            Piece(indices[name], 0, first.count, range(place * rows, (place + 1) * rows) if members[1:] else None)
            for place, name in enumerate(members)
        )
        return Source(torch.Size((first.count, rows * len(members), cols)), pieces)

    @cached_property
    def in_memory(self) -> InMemory:
        if self.memory is not None or not self.config:
            return self.memory or InMemory()
        names = {entry.name for entry in self.entries}
        try:
            return from_model(meta_model(self.config), (), lambda name, members: members[0] in names).memory
        except UnknownArchitecture:
            return InMemory()

    def is_extra(self, name: str) -> bool:
        """Whether checkpoints hold this tensor though the model ignores it, as with draft heads and rotary tables."""
        return name not in self.sources and any(re.search(pattern, name) for pattern in self.extras)

    def differences(self, other: "Manifest") -> list[str]:
        """How `other` differs, as lines that say `here` of this manifest and `there` of the other."""
        ours, theirs = ({entry.name: entry for entry in side.entries} for side in (self, other))
        kinds: dict[str, list[str]] = {}
        for name in ours | theirs:
            if name not in ours or name not in theirs:
                kinds.setdefault("only here" if name in ours else "only there", []).append(name)
                continue
            for key in _AGREED:
                here, there = getattr(ours[name], key), getattr(theirs[name], key)
                if here != there:
                    kind = "fused otherwise" if key == "group" else f"{key} {_shown(here)} here, {_shown(there)} there"
                    kinds.setdefault(kind, []).append(name)
                    break
        lines = [f"{kind}: {summary(names)}" for kind, names in kinds.items()]
        return lines or ([] if self.digest == other.digest else ["the same tensors, in another order"])

    def to_dict(self) -> dict[str, Any]:
        """JSON-safe. What entries have in common is written once."""
        kinds: dict[tuple[Any, ...], int] = {}
        rows = []
        for e in self.entries:
            choice = e.format, e.rule, e.frozen, e.reason, e.activations, e.input_rule
            kind = (e.shape, _shown(e.dtype), e.count, e.role, *choice)
            rows.append([e.name, e.layer, e.group, kinds.setdefault(kind, len(kinds))])
        return {
            "version": _VERSION,
            "recipe": self.recipe._to_dict(),
            "config": json.loads(json.dumps(self.config), parse_constant=lambda name: {"__float__": name}),
            "kinds": [[list(shape), *rest] for shape, *rest in kinds],
            "entries": rows[: len(self.own)],
            "draft": rows[len(self.own) :],
            "tied": {name: list(shape) for name, shape in self.tied.items()},
            "origins": self.origins,
            "extras": list(self.extras),
            "stacked": list(self.stacked),
            "kernels": self.kernels,
            "wide": self.wide,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Manifest":
        """The inverse of `to_dict`. The entries are taken as given."""
        try:
            if data["version"] != _VERSION:
                raise ValueError(f"it has version {data['version']}, not {_VERSION}")
            entries = []
            for name, layer, group, kind in (*data["entries"], *data.get("draft", ())):
                shape, dtype, count, role, format, *rest = data["kinds"][kind]
                if not isinstance(getattr(torch, dtype, None), torch.dtype) or format not in (None, *FORMATS):
                    raise ValueError(f"{name} has the dtype {dtype} and the format {format}")
                entries.append(
                    Entry(name, tuple(shape), getattr(torch, dtype), count, role, layer, group, format, *rest)
                )
            tied = {name: tuple(shape) for name, shape in data["tied"].items()}
            recipe = Recipe._from_dict(data["recipe"])
            names = tied, tuple(data["extras"]), tuple(data["stacked"])
            kernels = None if data.get("kernels") is None else checked_activations(data["kernels"])
            stored = frozenset(entry.name for entry in entries if entry.format and not entry.is_draft)
            rest = [None, dict(data["origins"]), kernels, stored, dict(data.get("wide", {}))]
            return cls(tuple(entries), recipe, data["config"], *names, *rest)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise RecipeError(
                f"The manifest cannot be read ({error!r}). Use one version of qrefit on both sides."
            ) from error

    def __repr__(self) -> str:
        return f"Manifest({len(self.entries)} entries, {self.recipe}, digest {self.digest[:12]})"


def _inventory(
    model: Any, config: dict[str, Any], revision: str | None, stored: frozenset[str], splits: Splits
) -> Inventory:
    """transformers describes the types that it knows. For others the checkpoint's own tensors say more than a class."""

    @cache
    def shapes() -> Shapes:
        return checkpoint_shapes(model, revision) if isinstance(model, str | os.PathLike) else {}

    if not is_known_type(config) and shapes() and has_only_wide_weights(shapes()):
        return from_shapes(shapes())
    try:
        built = meta_model(config, model_class(model) if isinstance(model, nn.Module) else None)
        return from_model(built, stored, splits)
    except UnknownArchitecture as error:
        if not shapes():
            raise RecipeError(f"{error} Give a folder with its safetensors files, or update transformers.") from None
        return from_shapes(widened(shapes(), compute_dtype(config)))


def _digest(entries: Sequence[Entry]) -> str:
    rows = [[entry.name, *(getattr(entry, key) for key in _AGREED)] for entry in entries]
    return hashlib.sha256(json.dumps(rows, default=str).encode()).hexdigest()


def _shown(value: object) -> str:
    return "none" if value is None else str(value).removeprefix("torch.")
