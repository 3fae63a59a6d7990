"""Draws the results. matplotlib is optional."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qrefit._errors import QrefitError

if TYPE_CHECKING:
    from qrefit._mismatch.layers import Layer
    from qrefit._mismatch.study import Result

KINDS = ("png", "svg", "pdf")
LAYERS_DRAWN = 16
_PLAIN, _QAT = "#d55e00", "#0072b2"


def check_plot(file: Path) -> None:
    """Refuses at once what would otherwise fail after the measurement."""
    if file.suffix[1:].lower() not in KINDS:
        raise QrefitError(f"Cannot draw {file}. End its name in .png, .svg or .pdf.")
    if file.is_dir() or not file.parent.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise QrefitError(f"Cannot write {file}. Name a file in a folder that exists and is writable.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise QrefitError("--plot needs matplotlib. Install it with `pip install matplotlib`.") from None


def draw(file: Path, title: str, floor: "Result", results: Sequence["Result"], layers: Sequence["Layer"] = ()) -> None:
    """Each recipe's k3 with its interval, and below them the worst layers, if they were ranked."""
    from matplotlib.figure import Figure

    layers = layers[:LAYERS_DRAWN]
    heights = [1.7 + 0.4 * len(results), *([0.9 + 0.22 * len(layers)] if layers else [])]
    figure = Figure(figsize=(8, sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    figure.suptitle(title, parse_math=False)
    _draw_recipes(panels[0], floor, results)
    if layers:
        panels[1].barh([layer.name for layer in layers], [layer.k3 for layer in layers], color=_PLAIN)
        panels[1].invert_yaxis()
        panels[1].set_xlabel("k3 with only this layer quantized, without QAT")
    figure.savefig(file, dpi=110, format=file.suffix[1:].lower())


def _draw_recipes(axes: Any, floor: "Result", results: Sequence["Result"]) -> None:
    base = floor.without_qat
    axes.axvspan(base.low, base.high, color="0.88")
    axes.axvline(base.k3, color="0.4", linestyle="--", label=f"{floor.name} floor")
    drawn = [base]
    for field, label, colour, shift in (
        ("without_qat", "without QAT", _PLAIN, -0.1),
        ("with_qat", "with QAT", _QAT, 0.1),
    ):
        points = {row + shift: point for row, result in enumerate(results) if (point := getattr(result, field))}
        errors = [[max(p.k3 - p.low, 0) for p in points.values()], [max(p.high - p.k3, 0) for p in points.values()]]
        axes.errorbar([p.k3 for p in points.values()], list(points), xerr=errors, fmt="o", color=colour, label=label)
        drawn += points.values()
    if positive := [point.k3 for point in drawn if point.k3 > 0]:
        axes.set_xscale("log")
        axes.set_xlim(min(positive) / 2, max(positive) * 3)
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set_ylim(max(len(results), 1) - 0.5, -0.5)
    axes.set_xlabel("k3, with its 95% interval")
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
