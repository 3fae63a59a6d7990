"""Applies a recipe to entries: which get a format, which are frozen, and what may not be split."""

import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from qrefit._errors import RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest import naming
from qrefit._manifest.entry import DRAFT, EXPERT, Entry
from qrefit._manifest.wide import why_wide
from qrefit._recipe import Patterns, Recipe
from qrefit._recipe.activations import SETTINGS


def unit_of(entry: Entry) -> str:
    """The module that an engine builds around the entry. One format holds for all of it."""
    return naming.experts_of(entry) or entry.group or naming.module_of(entry.name)


def summary(names: Iterable[str], limit: int = 12) -> str:
    """Names for a message, with those that differ only in their numbers told once."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\.\d+(?=\.|$)", ".*", name), []).append(name.replace(EXPERT, "*"))
    lines = [same[0] + (f" and {len(same) - 1} like it" if same[1:] else "") for same in alike.values()]
    return ", ".join(lines[:limit]) + (f", and {len(lines) - limit} more kinds" if lines[limit:] else "")


def stores_inputs(recipe: Recipe, format: str | None) -> bool:
    """`Entry.activations`. Where the recipe's setting can make no difference, it makes none to the digest."""
    return bool(recipe.activations) or format is None or FORMATS[format].weight_only


def quantizes_stack(recipe: Recipe, name: str, members: Sequence[str]) -> bool:
    """Whether the experts in this stack get a format."""
    format = recipe._format("moe") if isinstance(recipe, Recipe) else None
    return format is not None and not any(map(Patterns(recipe.ignore).find, (name, members[0].replace(EXPERT, "0"))))


class _Selection:
    """One list of patterns, which must take or leave each of an engine's modules whole."""

    def __init__(self, setting: str, patterns: Sequence[str]) -> None:
        self.setting = setting
        self.patterns = Patterns(patterns)
        self._first: dict[str, tuple[str, str | None]] = {}

    def find(self, entry: Entry, first: int, unit: str | None) -> str | None:
        """The pattern that matches this run of members. With a `unit`, all that was seen of it must agree."""
        if not self.patterns:
            return None
        engine_name = naming.experts_of(entry) or entry.group
        whole = self.patterns.find(engine_name) if engine_name else None
        for index in range(first, first + entry.count):
            name = entry.member_name(index)
            pattern = self.patterns.find(name) or whole
            if unit is not None:
                other, other_pattern = self._first.setdefault(unit, (name, pattern))
                if (pattern is None) != (other_pattern is None):
                    hit, missed = (name, other) if pattern else (other, name)
                    raise self._split(entry, pattern or other_pattern, hit, missed)
        return pattern

    def _split(self, entry: Entry, pattern: str | None, hit: str, missed: str) -> RecipeError:
        if experts := naming.experts_of(entry):
            cause, whole = "engines hold a layer's routed experts as one module", [experts]
        else:
            parent = naming.module_of(naming.module_of(entry.name))
            cause = "engines fuse them into one matrix"
            whole = [f"{parent}.{leaf}".lstrip(".") for leaf in naming.fusion_of(entry.name)[1]]
        return RecipeError(
            f"The `{self.setting}` pattern {pattern!r} matches {hit} but not {missed}, and {cause}. "
            f"List {', '.join(whole)}, or narrow the pattern so that it matches none of it."
        )


class Chooser:
    """Gives entries their formats, one at a time and in any order, so it serves models and streams alike.

    `stored` names the entries that a checkpoint or an engine holds quantized. `why_wide` does not apply to them.
    """

    def __init__(self, recipe: Recipe, ignore_setting: str = "ignore", stored: Collection[str] = ()) -> None:
        if not isinstance(recipe, Recipe):
            raise RecipeError(f"The recipe is a {type(recipe).__name__}. Pass a qrefit.Recipe, or Recipe.load(path).")
        self._recipe, self._stored = recipe, stored
        self._ignore = _Selection(ignore_setting, recipe.ignore)
        self._frozen = _Selection("frozen", recipe.frozen)
        self._qat = Chooser(recipe._qat, "qat.ignore_patterns", stored) if recipe._qat else None
        self._disagreements: dict[tuple[str | None, str | None], dict[str, None]] = {}

    def choose(self, entry: Entry, first: int = 0, mates: Sequence[Entry] = ()) -> Entry:
        """The entry under the recipe. `mates` are the entries of its unit, where they are known."""
        recipe = self._recipe
        setting = SETTINGS.get(entry.role, "linear")
        format = None if entry.role == "other" else recipe._format(setting)
        ignored = self._ignore.find(entry, first, unit_of(entry) if format else None)
        if entry.role == "other":
            reason = entry.reason
            if reason == naming.UNSPLIT and recipe.moe and not ignored:
                raise RecipeError(f"{entry.name} holds {reason}, so `moe: {recipe.moe}` cannot apply. Leave `moe` out.")
        elif format is None:
            reason = f"the recipe has no `{setting}` format"
        elif ignored:
            format, reason = None, f"ignored by {ignored}"
        elif misfit := _misfit(format, entry, mates):
            format, reason = None, misfit
        elif entry.name not in self._stored and (wide := why_wide(entry, format)):
            format, reason = None, wide
        else:
            reason = "routed experts" if entry.role == "expert" else "projection"
        if self._qat and (trained := self._qat.choose(entry, first, mates).format) != format:
            self._disagreements.setdefault((trained, format), {})[naming.module_of(entry.name)] = None

        fused = naming.experts_of(entry) or naming.fusion_of(entry.name)[0]
        frozen = self._frozen.find(entry, first, fused and f"{fused} {entry.name.rpartition('.')[2]}")
        return replace(
            entry,
            format=format,
            rule=recipe._rule(format) if format else None,
            frozen=frozen is not None,
            reason=reason,
            activations=stores_inputs(recipe, format),
            input_rule=recipe._input_rule(format, entry.role) if format else None,
        )

    def check_qat(self) -> None:
        """Refuses a `qat` block that has covered other layers than the rollout so far."""
        if self._disagreements:
            kinds = "; ".join(
                f"{trained or 'Full precision'} in QAT but {served or 'full precision'} in the rollout: "
                + summary(names)
                for (trained, served), names in self._disagreements.items()
            )
            raise RecipeError(
                f"The `qat` block and `rollout.quantization` cover different layers. {kinds}. Make `mode` agree with "
                "`linear` and `moe`, and `ignore_patterns` with `ignore`."
            )

    def finish(self, tied: Sequence[str] = (), extras: Sequence[str] = ()) -> None:
        """Reports what can be known only once every entry was seen. Patterns may also name tied copies and extras."""
        self.check_qat()
        for selection in (self._ignore, self._frozen, *([self._qat._ignore] if self._qat else [])):
            for name in (*tied, "lm_head.weight"):
                selection.patterns.find(name)
            if unused := [pattern for pattern in selection.patterns.unused if not _names_extra(pattern, extras)]:
                shown = ", ".join(map(repr, unused[:8])) + (f" and {len(unused) - 8} more" if unused[8:] else "")
                warnings.warn(
                    f"`{selection.setting}` has a pattern that matches nothing in this model: {shown}. "
                    "Patterns are matched against checkpoint names, which `qrefit plan` shows.",
                    stacklevel=4,
                )


def _names_extra(pattern: str, extras: Sequence[str]) -> bool:
    """A draft head has no entries to match, so the pattern's own text has to look like its name."""
    text = pattern.removeprefix("re:").replace("\\", "").strip("^$.*") + "."
    named = (re.search(extra, name) for extra in extras for name in (text, f"model.{text}"))
    return text.startswith(f"{DRAFT}.") or any(named)


def _misfit(name: str, entry: Entry, mates: Sequence[Entry]) -> str | None:
    format = FORMATS[name]
    rows, cols = entry.shape
    width = format.block[1]
    if not format.fits(rows, cols):
        return f"{cols} inputs do not fill {name}'s blocks of {width}"
    # An expert's other projections have the transposed shape, which a stream may not have shown yet.
    if entry.role == "expert" and not format.fits(cols, rows):
        return f"the experts' other projection has {rows} inputs, which do not fill {name}'s blocks of {width}"
    for mate in mates:
        if mate.role != "other" and not format.fits(*mate.shape):
            leaf = naming.module_of(mate.name).rpartition(".")[2]
            return f"fused with {leaf}, whose {mate.shape[1]} inputs do not fill {name}'s blocks of {width}"
    return None


def apply_recipe(
    entries: Sequence[Entry], recipe: Recipe, tied: Iterable[str], extras: Sequence[str], stored: Collection[str] = ()
) -> tuple[Entry, ...]:
    """All of a model's entries under a recipe."""
    units: dict[str, list[Entry]] = {}
    for entry in entries:
        units.setdefault(unit_of(entry), []).append(entry)
    chooser = Chooser(recipe, stored=stored)
    chosen = {entry.name: chooser.choose(entry, mates=units[unit_of(entry)]) for entry in entries}
    for entry in chosen.values():
        module = naming.module_of(entry.name)
        bias = chosen.get(f"{module}.bias")
        if entry.format and entry.frozen and bias and not bias.frozen:
            raise RecipeError(
                f"{entry.name} is frozen and quantized, but its bias is not frozen, and an engine rebuilds the two "
                f"together. List {module.replace(EXPERT, '*')} in `frozen`, without `.weight`."
            )
    chooser.finish(list(tied), extras)
    return tuple(chosen.values())
