"""`qrefit demo`: the whole loop, in one process."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from qrefit._cli.options import Frozen, Ignore, Json, Linear, Moe, RecipeFile, ScaleRule, build_recipe
from qrefit._cli.reporting import out, print_json, printable, progress

if TYPE_CHECKING:
    from qrefit._demo import Step

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(
    model: Annotated[str, typer.Option(metavar="MODEL", help="A checkpoint's folder, or a hub id.")] = DEFAULT_MODEL,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Training steps, each followed by a sync.")] = 5,
    recipe: RecipeFile = None,
    linear: Linear = None,
    moe: Moe = None,
    ignore: Ignore = None,
    frozen: Frozen = None,
    scale_rule: ScaleRule = None,
    json: Json = False,
) -> None:
    """Train a small model for a few steps, and refit a quantized engine after each. All-MXFP8 by default."""
    from qrefit._demo import QUESTION, Demo
    from qrefit._recipe import Recipe

    chosen = build_recipe(recipe, linear, moe, ignore, frozen, scale_rule, default=Recipe("mxfp8", "mxfp8"))
    with progress() as bars:
        task = bars.add_task("Loading the engine and the trainer", total=steps + 3)
        with Demo(model, chosen) as run:
            bars.update(task, advance=1, description="Asking the engine")
            before = run.answer()
            history = []
            for step in range(steps):
                bars.update(task, advance=1, description=f"Step {step + 1}: train, sync, sample")
                history.append(run.step())
            after = run.answer()
            bars.update(task, advance=1, description="Sending a NaN")
            failure = run.fail()

    if json:
        answers = {"question": QUESTION, "answer_before": before, "answer_after": after}
        results = {"steps": [asdict(step) for step in history], "failed_sync": asdict(failure)}
        print_json({"model": model, "linear": chosen.linear, "moe": chosen.moe, **answers, **results})
        return
    out.print(f"{model}, linear: {chosen.linear or 'none'}, moe: {chosen.moe or 'none'}", style="bold")
    out.print(f"\nQuestion: {QUESTION}\nEngine before: {printable(before)}\n")
    out.print(_table(history))
    out.print(f"\nEngine after: {printable(after)}", style="green" if after != before else "yellow")
    out.print("\nNow the next step's weights, with a NaN in the last layer:", style="bold")
    out.print(failure.error, style="red")
    state = "unchanged" if failure.rolled_back else "CHANGED"
    out.print(f"The engine is at version {failure.version}, and its live bytes are {state}.")


def _table(history: "list[Step]") -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("version", "loss", "sent MB", "sync s", "k3 before sync", "k3 after sync"):
        table.add_column(title, justify="right")
    for step in history:
        size = f"{step.bytes_sent / 1e6:.1f}"
        mismatch = (f"{step.k3_stale:.5f}", f"{step.k3:.5f}")
        table.add_row(str(step.version), f"{step.loss:.3f}", size, f"{step.seconds:.3f}", *mismatch)
    return table
