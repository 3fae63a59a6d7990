"""What all dialects share. Each lists the spelling that it uses for each format."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from qrefit._errors import RecipeError
from qrefit._manifest import EXPERT, Entry, Manifest, naming

Tensors = dict[str, torch.Tensor]
# The ends of the names that hold all of a layer's experts at once.
BLOCKS, SCALES = "_blocks", "_scales"


class Layers(NamedTuple):
    """What a `quantization_config` has to say. A format is None if no layer has it."""

    linear: str | None
    moe: str | None
    activations: bool
    unquantized: list[str]  # Full module names. A layer's routed experts are one module, which ends in `.experts`.


class Spelling(NamedTuple):
    """One convention for checkpoints."""

    tensors: Callable[[Entry, Tensors], Tensors]  # The entry's parts, by their names within its module.
    config: Callable[[Layers], dict[str, Any]]
    # What a checkpoint holds beside them, and no engine reads.
    notes: Callable[[Entry], Tensors] = lambda entry: {}
    mixes: bool = False  # Whether one configuration can give dense layers and experts different formats.


@dataclass(frozen=True)
class Dialect:
    """The names of a checkpoint's tensors, and the `quantization_config` that goes with them."""

    name: ClassVar[str]

    @property
    def spellings(self) -> Mapping[str, Spelling]:
        raise NotImplementedError

    def for_model(self, manifest: Manifest) -> "Dialect":
        """The dialect to export this model in. Its reader may take some models only in another spelling."""
        return self

    def spelling(self, format: str) -> Spelling:
        """Raises RecipeError for a format that the dialect lacks."""
        return _spelling(self, format)

    def check(self, manifest: Manifest) -> None:
        """Raises RecipeError unless one checkpoint of this dialect can hold the manifest."""
        linear, moe = formats_of(manifest)
        spellings = [self.spelling(format) for format in (linear, moe) if format]
        if linear and moe and linear != moe and not all(spelling.mixes for spelling in spellings):
            if (linear, moe) == ("fp8", "mxfp4"):
                remedy = "Use the sglang dialect"
            elif "fp8" in (linear, moe):
                remedy = "Block FP8 is always written natively, with one format for all layers: give both one format"
            else:
                remedy = "Use the compressed-tensors dialect, which vLLM reads"
            raise RecipeError(
                f"The {self.name} dialect cannot express `linear: {linear}` with `moe: {moe}`. "
                f"{remedy}, or leave the dense layers in BF16 with `linear: null`."
            )

    def spell(self, entry: Entry, parts: Tensors) -> Tensors:
        """Checkpoint names, with EXPERT in them, for `[count, ...]` parts. Views, unless values must be converted."""
        if entry.format is None:
            return {entry.name: parts["data"]}
        module = entry.name.removesuffix("weight")
        return {module + leaf: stack for leaf, stack in self.spelling(entry.format).tensors(entry, parts).items()}

    def stored(self, entry: Entry, parts: Tensors) -> Tensors:
        """As `spell`, with all that a checkpoint holds."""
        notes = self.spelling(entry.format).notes(entry) if entry.format else {}
        module, count = entry.name.removesuffix("weight"), len(parts["data"])
        return self.spell(entry, parts) | {module + leaf: each.expand(count, -1) for leaf, each in notes.items()}

    def spell_part(self, entry: Entry, part: str, stack: torch.Tensor) -> Tensors:
        """The same for one part. Empty if the dialect leaves that part out."""
        parts = {each.name: stack.new_empty(0, dtype=each.dtype) for each in entry.parts} | {part: stack}
        return {name: spelled for name, spelled in self.spell(entry, parts).items() if len(spelled)}

    def quantization_config(self, manifest: Manifest) -> dict[str, Any] | None:
        """None if nothing is quantized."""
        self.check(manifest)
        linear, moe = formats_of(manifest)
        format = moe or linear
        if format is None:
            return None
        layers = Layers(linear, moe, bool(manifest.recipe.activations), unquantized_modules(manifest))
        return self.spelling(format).config(layers)


@functools.cache
def _spelling(dialect: Dialect, format: str) -> Spelling:
    """An engine asks for each entry of each sync, while it is paused."""
    if format not in dialect.spellings:
        raise RecipeError(
            f"The {dialect.name} dialect cannot express {format}, only {' and '.join(dialect.spellings)}. "
            "Use the compressed-tensors dialect."
        )
    return dialect.spellings[format]


def formats_of(manifest: Manifest) -> tuple[str | None, str | None]:
    """The formats of the dense layers and of the experts."""
    formats = {entry.role: entry.format for entry in manifest.entries if entry.format}
    return formats.get("linear"), formats.get("expert")


def unquantized_modules(manifest: Manifest) -> list[str]:
    """The full names of the modules that a reader might quantize and must not. A layer's experts are one module."""
    tensors = [(entry.name, entry.shape) for entry in manifest.entries if entry.format is None]
    modules = {}
    for name, shape in (*tensors, *manifest.tied.items()):
        name = naming.split_member(name)[0]
        if len(shape) == 3 and (stacked := naming.stacked_members(name)):
            modules[stacked[0].partition(f".{EXPERT}.")[0]] = True
        elif len(shape) > 1 and name.endswith(".weight"):
            modules[naming.module_of(name).partition(f".{EXPERT}.")[0]] = True
    return list(modules | {"lm_head": True})


def is_whole(stacks: Iterable[str]) -> bool:
    """Whether a checkpoint holds this result of `spell` as it is, and not expert by expert."""
    return any(name.endswith((f"_proj{BLOCKS}", f"_proj{SCALES}")) for name in stacks)


def whole_runs(runs: Iterable[tuple[Entry, int, Tensors]], dialect: Dialect) -> Iterator[tuple[Entry, int, Tensors]]:
    """Joins the runs of those entries that the dialect spells as whole stacks."""
    waiting: dict[str, list[tuple[int, Tensors]]] = {}
    for entry, first, parts in runs:
        if len(parts["data"]) == entry.count or not is_whole(dialect.spell(entry, parts)):
            yield entry, first, parts
            continue
        held = waiting.setdefault(entry.name, [])
        held.append((first, {name: part.clone() for name, part in parts.items()}))
        if sum(len(each["data"]) for _, each in held) == entry.count:
            ordered = [each for _, each in sorted(waiting.pop(entry.name), key=lambda run: run[0])]
            yield entry, 0, {name: torch.cat([each[name] for each in ordered]) for name in parts}


def members(stacks: Mapping[str, torch.Tensor], first: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """The result of `spell` as checkpoint tensors, expert by expert. `first` is the index of the first expert."""
    if is_whole(stacks):
        yield from stacks.items()
        return
    for index, tensors in enumerate(zip(*(stack.unbind() for stack in stacks.values()), strict=True), first):
        for name, tensor in zip(stacks, tensors, strict=True):
            yield name.replace(EXPERT, str(index)), tensor
