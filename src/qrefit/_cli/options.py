"""The options that several commands share. A command declares them with these defaults:

def plan(model: Model, recipe: RecipeFile = None, linear: Linear = None, moe: Moe = None, ignore: Ignore = None,
         frozen: Frozen = None, scale_rule: ScaleRule = None, json: Json = False) -> None:
    chosen = build_recipe(recipe, linear, moe, ignore, frozen, scale_rule)
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from qrefit._recipe import Recipe


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel="Recipe", show_default=False)


_FORMATS = "fp8, mxfp8, mxfp4, nvfp4, int4, int4_g128 or none"

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint's folder, or a hub id.", show_default=False)]
RecipeFile = Annotated[Path | None, _option("--recipe", "FILE", "A recipe or verl YAML file. Options override it.")]
Linear = Annotated[str | None, _option("--linear", "FORMAT", f"For all projections but routed experts: {_FORMATS}.")]
Moe = Annotated[str | None, _option("--moe", "FORMAT", f"For routed experts: {_FORMATS}.")]
Ignore = Annotated[list[str] | None, _option("--ignore", "PATTERN", "Layers to leave in full precision. Repeatable.")]
Frozen = Annotated[list[str] | None, _option("--frozen", "PATTERN", "Tensors that are never sent. Repeatable.")]
ScaleRule = Annotated[str | None, _option("--scale-rule", "RULE", "floor, round_up or even, where a format has it.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, for scripts.")]


def build_recipe(
    file: Path | None,
    linear: str | None,
    moe: str | None,
    ignore: list[str] | None = None,
    frozen: list[str] | None = None,
    scale_rule: str | None = None,
    *,
    default: "Recipe | None" = None,
) -> "Recipe":
    """The file's recipe with the options laid over it: formats and the rule replace its own, patterns are added.

    `default` stands in for the file when neither a file nor a format is given.
    """
    from qrefit._recipe import Recipe

    if file is not None:
        base = Recipe.load(file)
    else:
        base = default if default is not None and linear is None and moe is None else Recipe()
    changes: dict[str, Any] = {"ignore": (*base.ignore, *(ignore or ())), "frozen": (*base.frozen, *(frozen or ()))}
    for field, value in (("linear", linear), ("moe", moe), ("scale_rule", scale_rule)):
        if value is not None:
            changes[field] = None if value.strip().lower() in ("none", "null") else value
    return Recipe._from_dict(base._to_dict() | changes)  # Unlike `replace`, this keeps the check of a `qat` block.
