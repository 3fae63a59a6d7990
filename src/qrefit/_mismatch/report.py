"""The results as tables, and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from qrefit._mismatch.layers import Layer
from qrefit._mismatch.statistics import Mismatch
from qrefit._mismatch.study import Result

LAYERS_SHOWN = 20


def as_json(result: Result) -> dict[str, Any]:
    return asdict(result) | {"recipe": result.recipe._to_dict()}


def recipe_table(floor: Result, results: Sequence[Result]) -> Table:
    """For each engine, a line without QAT and one with."""
    table = _table("Recipe, weights", "QAT", "k3", "95% interval", "x floor", "p99", "max", "rerouted")
    for result in (floor, *results):
        sides = (("no", result.without_qat), ("yes", result.with_qat))
        lines = [[label, *_cells(mismatch, floor.without_qat.k3)] for label, mismatch in sides if mismatch]
        name = f"{result.name}{' floor' if result is floor else ''}, {decimal(result.weight_bytes, separator='')}"
        table.add_row(Text(name), *map("\n".join, zip(*lines, strict=True)))
    return table


def layer_table(layers: Sequence[Layer]) -> Table:
    table = _table("Layer", "k3 alone", "share", "to ignore")
    total = sum(layer.k3 for layer in layers) or 1.0
    rows = [(layer.name, layer.k3, layer.extra_bytes) for layer in layers[:LAYERS_SHOWN]]
    if rest := layers[LAYERS_SHOWN:]:
        rows.append(
            (f"{len(rest)} more, which --json lists", sum(r.k3 for r in rest), sum(r.extra_bytes for r in rest))
        )
    for name, k3, size in rows:
        table.add_row(Text(name), figure(k3), f"{k3 / total:.1%}", f"+{decimal(size)}")
    return table


def figure(k3: float) -> str:
    return f"{k3:.1e}" if 0 < k3 < 1e-4 or k3 >= 1000 else f"{k3:.{5 if k3 < 0.1 else 3 if k3 < 10 else 0}f}"


def _table(first: str, *numbers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for title in numbers:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def _cells(mismatch: Mismatch, floor: float) -> list[str]:
    return [
        figure(mismatch.k3),
        f"{figure(mismatch.low)}-{figure(mismatch.high)}",
        _ratio(mismatch.k3 / floor) if floor else "-",
        _ratio(mismatch.ratio_p99),
        _ratio(mismatch.ratio_max),
        "-" if mismatch.rerouted is None else f"{mismatch.rerouted:.1%}",
    ]


def _ratio(value: float) -> str:
    return f"{value:.{2 if value < 10 else 0}f}" if value < 1e5 else f"{value:.0e}"
