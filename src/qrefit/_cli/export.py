"""`qrefit export`: a quantized checkpoint from a full-precision one."""

import time
from typing import Annotated

import typer
from rich.filesize import decimal

from qrefit._cli.options import Frozen, Ignore, Json, Linear, Model, Moe, RecipeFile, ScaleRule, build_recipe
from qrefit._cli.reporting import out, print_json, printable, progress
from qrefit._errors import RecipeError

Folder = Annotated[str, typer.Argument(metavar="FOLDER", help="A new or empty folder.", show_default=False)]
DialectName = Annotated[
    str, typer.Option("--dialect", metavar="NAME", help="compressed-tensors, native, modelopt or sglang.")
]


def export(
    model: Model,
    folder: Folder,
    recipe: RecipeFile = None,
    linear: Linear = None,
    moe: Moe = None,
    ignore: Ignore = None,
    frozen: Frozen = None,
    scale_rule: ScaleRule = None,
    dialect: DialectName = "compressed-tensors",
    json: Json = False,
) -> None:
    """Write a quantized checkpoint. It needs memory for a few buckets, not for the model."""
    if recipe is None and linear is None and moe is None:
        raise RecipeError("No format is chosen. Give --linear, --moe or --recipe, such as --linear fp8 --moe fp8.")
    from qrefit._dialects import get_dialect
    from qrefit._export.checkpoint import write_checkpoint
    from qrefit._manifest.overview import bytes_after, bytes_before

    chosen, spelling = build_recipe(recipe, linear, moe, ignore, frozen, scale_rule), get_dialect(dialect)
    start = time.perf_counter()
    with progress() as bars:
        bar = bars.add_task("Writing", total=None)
        manifest = write_checkpoint(
            model, chosen, folder, spelling, lambda done, total: bars.update(bar, completed=done, total=total)
        )
    seconds = time.perf_counter() - start
    before, after = bytes_before(manifest.entries), bytes_after(manifest.entries)
    quantized = sum(entry.count for entry in manifest.entries if entry.format)
    if json:
        about = {"model": model, "folder": folder, "dialect": spelling.name, "recipe": chosen._to_dict()}
        sizes = {"quantized_tensors": quantized, "bytes_before": before, "bytes_after": after}
        print_json(about | sizes | {"seconds": round(seconds, 3)})
    else:
        sizes_told = f"{quantized:,} matrices quantized, {decimal(before)} to {decimal(after)}"
        out.print(f"Wrote {printable(folder)}: {sizes_told}, in {seconds:.1f} s.", soft_wrap=True)
