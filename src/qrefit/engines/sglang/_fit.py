"""Keeps the layers in full precision that SGLang cannot serve in their format, under this launch."""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qrefit._errors import RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest import Entry, Manifest, naming
from qrefit._manifest.choice import summary, unit_of
from qrefit._manifest.overview import bytes_before
from qrefit._recipe import Patterns
from qrefit.engines.sglang._splits import Misfit, cut_blocks, leaf_of

# A module's name from its stack of layers on, which a trainer's model shares, and from within its block.
_ENDS = re.compile(r"(?:^|\.)([^.]+\.\d+\.(.+))$")


@dataclass(frozen=True)
class _BuiltWide:
    """Modules that one of SGLang's model files never quantizes, though other engines do."""

    model_type: str  # An expression.
    modules: tuple[str, ...]
    format: str | None = None  # None for every format.
    only_old: bool = False


_BUILT_WIDE = (
    _BuiltWide("olmo", ("self_attn",)),
    _BuiltWide("step3p[57].*", ("g_proj",)),
    _BuiltWide("laguna", ("g_proj",), only_old=True),
    _BuiltWide("qwen3_next", ("self_attn.[qkv]_proj",), "nvfp4"),
    _BuiltWide("qwen3_5.*", ("self_attn", "linear_attn"), "nvfp4", only_old=True),
)


def fitted(manifest: Manifest, server_args: Mapping[str, Any], *, old: bool, fixed: Collection[str] = ()) -> Manifest:
    """`fixed` names the entries whose format a checkpoint has settled. `old` is for a release before 1.0.

    Raises if one of those does not fit, or if most of what the recipe asks for does not.
    """
    asked = [entry for entry in manifest.entries if entry.format]
    misfits = [*cut_blocks(manifest.entries, manifest.config or {}, server_args), *_unbuilt(manifest, asked, old)]
    reasons = {_whole(each.entry): each.reason for each in reversed(misfits)}
    if not (left := [entry for entry in asked if _whole(entry) in reasons]):
        return manifest
    if 2 * bytes_before(left) > bytes_before(asked):
        raise RecipeError(max(misfits, key=lambda each: bytes_before([each.entry])).error)
    for entry in left:
        if entry.name in fixed:
            raise RecipeError(next(each.error for each in misfits if _whole(each.entry) == _whole(entry)))
    warnings.warn(
        f"{len(left)} of the recipe's {len(asked)} layers stay in full precision, since SGLang cannot serve them in "
        f"their format with these settings: {summary(_module(entry) for entry in left)}. link.recipe leaves them out "
        "too, and `qrefit plan --engine sglang` says why.",
        stacklevel=4,
    )
    return manifest.keeping_wide(_patterns(asked, reasons))


def _module(entry: Entry) -> str:
    return naming.experts_of(entry) or naming.module_of(entry.name)


def _whole(entry: Entry) -> str:
    """What has to keep one format in SGLang."""
    return naming.module_of(_module(entry)) if "shared_expert" in entry.name else unit_of(entry)


def _unbuilt(manifest: Manifest, asked: list[Entry], old: bool) -> Iterator[Misfit]:
    model_type = str((manifest.config or {}).get("model_type"))
    for wide in _BUILT_WIDE:
        if re.fullmatch(wide.model_type, model_type) and (old or not wide.only_old):
            patterns, remedy = Patterns(wide.modules), " and ".join(map(repr, wide.modules))
            for entry in asked:
                if wide.format in (None, entry.format) and patterns.find(entry.name):
                    error = f"SGLang builds {entry.name} unquantized, where the recipe asks for {entry.format}."
                    yield Misfit(entry, "SGLang builds it unquantized", f"{error} Add {remedy} to the recipe's ignore.")
    names = {entry.name for entry in asked}
    for entry in asked:
        down = entry.name.replace("shared_experts.gate_proj", "shared_experts.down_proj")
        if down not in names and entry.format in ("fp8", "mxfp8"):
            reason = "SGLang needs all of a shared expert in one format"
            yield Misfit(entry, reason, f"{reason}, but {down} is left out. Ignore `shared_experts` as a whole.")
        if model_type == "llama4" and leaf_of(entry) in ("q_proj", "k_proj") and entry.format != "fp8":
            reason = "SGLang reorders its rows, and not their scales"
            yield Misfit(entry, reason, f"{entry.name} cannot be {entry.format}: {reason}. Ignore 'qkv_proj'.")
        if leaf_of(entry) == "kv_b_proj" and FORMATS[str(entry.format)].element.per_byte == 2:
            reason = "SGLang cannot derive its absorbed attention matrices from a 4-bit kv_b_proj"
            yield Misfit(entry, reason, f"{reason}. Add 'kv_b_proj' to the recipe's ignore.")


def _patterns(asked: list[Entry], reasons: Mapping[str, str]) -> dict[str, str]:
    """For each module that stays wide, the shortest of its names that means no other, with its reason."""
    kept = "".join(f".{_module(entry)}. " for entry in asked if _whole(entry) not in reasons)
    patterns = {}
    for entry in asked:
        if reason := reasons.get(_whole(entry)):
            ends = _ENDS.search(module := _module(entry))
            names = (name for name in (ends[2], ends[1]) if f".{name}." not in kept) if ends else ()
            patterns[next(iter(names), module)] = reason
    return patterns
