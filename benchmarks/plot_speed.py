"""Draws docs/speed.png from the first table of docs/speed.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

page = Path(__file__).parents[1] / "docs" / "speed.md"
rows = re.findall(r"^\| ((?:Stock|qrefit) [^|]+) \| ([\d.]+) \|", page.read_text(), re.MULTILINE)[::-1]
figure = Figure(figsize=(8, 3.2), layout="constrained")
axes = figure.subplots()
colors = ["0.6" if name.startswith("Stock") else "tab:blue" for name, _ in rows]
bars = axes.barh([name.replace("`", "") for name, _ in rows], [float(seconds) for _, seconds in rows], color=colors)
axes.bar_label(bars, [f"{seconds} s" for _, seconds in rows], padding=3)
axes.set_xlabel("Seconds for one sync of 30 GB of BF16, on an H200")
axes.margins(x=0.1)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(page.with_suffix(".png"), dpi=110)
