"""`qrefit plan`: what a recipe does to a model, from its configuration alone."""

import dataclasses
import re

from rich import box
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from qrefit._cli.options import Frozen, Ignore, Json, Linear, Model, Moe, RecipeFile, ScaleRule, build_recipe
from qrefit._cli.reporting import out, print_json, printable

_IN_BLOCKS = re.compile(r"(.*?\.(?:\d+|\{[\d, -]+\}))\.(.+)")


def plan(
    model: Model,
    recipe: RecipeFile = None,
    linear: Linear = None,
    moe: Moe = None,
    ignore: Ignore = None,
    frozen: Frozen = None,
    scale_rule: ScaleRule = None,
    json: Json = False,
) -> None:
    """Show each group of layers with its format, the reason, and its size before and after. Loads no weights."""
    from qrefit._link.costs import memory_costs
    from qrefit._manifest import Manifest
    from qrefit._manifest.overview import overview

    manifest = Manifest.resolve(model, build_recipe(recipe, linear, moe, ignore, frozen, scale_rule))
    rows = overview(manifest.entries)
    before, after = sum(row.bytes_before for row in rows), sum(row.bytes_after for row in rows)
    costs = memory_costs(manifest)
    if json:
        about = {"model": model, "recipe": manifest.recipe._to_dict(), "digest": manifest.digest}
        groups = [dataclasses.asdict(row) for row in rows]
        memory = [dataclasses.asdict(cost) for cost in costs]
        print_json(about | {"bytes_before": before, "bytes_after": after, "groups": groups, "memory": memory})
        return

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("Layers", overflow="fold")
    table.add_column("Format", no_wrap=True)
    table.add_column("Reason", overflow="fold", max_width=40)
    table.add_column("Before", justify="right", no_wrap=True)
    table.add_column("After", justify="right", no_wrap=True)
    heading = ""
    for row in rows:
        # Names are long and terminals narrow, so rows that share their blocks go under one heading.
        label = re.sub(r",(?=\S)", ", ", printable(row.layers))
        if split := _IN_BLOCKS.fullmatch(label):
            if split[1] != heading:
                table.add_row(Text(split[1]))
            heading, label = split[1], split[2]
        else:
            heading = ""
        table.add_row(
            Padding.indent(Text(label), 2 if heading else 0),
            Text(row.format, style="green") if row.format else Text("-", style="dim"),
            Text(printable(row.reason) + (", frozen" if row.frozen else "")),
            decimal(row.bytes_before),
            decimal(row.bytes_after),
        )
    table.add_row("Total", "", f"{after / before:.0%} of the size", decimal(before), decimal(after), style="bold")
    out.print(table)
    modes = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    modes.add_column("Extra memory")
    for column in ("Trainer", "in a sync", "Engine", "in a sync"):
        modes.add_column(column, justify="right")
    for cost in costs:
        modes.add_row(cost.mode, *map(decimal, dataclasses.astuple(cost)[1:]))
    out.print("", modes)
    if not (manifest.recipe.linear or manifest.recipe.moe):
        out.print("Nothing is quantized. Choose formats with --linear and --moe, or give a --recipe.", soft_wrap=True)
