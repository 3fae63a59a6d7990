"""A manifest in a few rows, for people: alike layers share a row."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qrefit._manifest import naming
from qrefit._manifest.entry import EXPERT, Entry

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass(frozen=True)
class Row:
    """Tensors that differ only in their block's number and their last name, and are treated alike."""

    layers: str
    format: str | None
    scale_rule: str | None
    frozen: bool
    reason: str
    tensors: int
    bytes_before: int
    bytes_after: int
    names: tuple[str, ...]  # Of the entries, with `*` for the expert.


def bytes_before(entries: Iterable[Entry]) -> int:
    return sum(entry.count * math.prod(entry.shape) * entry.dtype.itemsize for entry in entries)


def bytes_after(entries: Iterable[Entry]) -> int:
    return sum(entry.count * part.nbytes for entry in entries for part in entry.parts)


def overview(entries: Sequence[Entry]) -> list[Row]:
    """Rows in the model's order. Norms, biases and the like come last, in one."""
    kinds: dict[tuple[object, ...], list[Entry]] = {}
    for entry in entries:
        kinds.setdefault((_kind(entry), entry.format, entry.frozen, entry.reason), []).append(entry)
    # Modules share a row only if they occur in the same blocks, so that a row names nothing that is not there.
    rows: dict[tuple[object, ...], list[Entry]] = {}
    for (kind, *treatment), alike in kinds.items():
        blocks = tuple(entry.layer for entry in alike)
        rows.setdefault((naming.module_of(str(kind)) or kind, blocks, *treatment), []).extend(alike)
    return [_row(alike) for alike in sorted(rows.values(), key=lambda a: a[0].reason == naming.NOT_A_PROJECTION)]


def _kind(entry: Entry) -> str:
    if entry.reason in (naming.NOT_A_PROJECTION, naming.TOWER):
        return entry.reason
    return _NUMBER.sub("*", entry.name.removesuffix(".weight"))


def _row(entries: Sequence[Entry]) -> Row:
    first = entries[0]
    names = tuple(entry.name.replace(EXPERT, "*") for entry in entries)
    count = sum(entry.count for entry in entries)
    before, after = bytes_before(entries), bytes_after(entries)
    return Row(_label(entries), first.format, first.rule, first.frozen, first.reason, count, before, after, names)


def _label(entries: Sequence[Entry]) -> str:
    """Such as `model.layers.{0-23}.self_attn.{q_proj,k_proj,v_proj}`."""
    first = entries[0]
    if first.reason == naming.NOT_A_PROJECTION:
        return "norms, biases and the like"
    paths = [entry.name.removesuffix(".weight").split(".") for entry in entries]
    if first.reason == naming.TOWER:
        shared = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
        return ".".join(column[0] for column in shared) or "towers and projectors"
    label = ".".join(_choices(list(dict.fromkeys(column))) for column in zip(*paths, strict=True))
    return label.replace(EXPERT, _choices([str(expert) for expert in range(first.count)]))


def _choices(values: list[str]) -> str:
    if len(values) == 1:
        return values[0]
    if all(value.isdecimal() for value in values):
        numbers = sorted(map(int, values))
        runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
        values = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return "{" + ",".join(values) + "}"
