"""`qrefit serve`."""

import typer

from qrefit._cli.options import Frozen, Ignore, Linear, Model, Moe, RecipeFile, ScaleRule, build_recipe
from qrefit._errors import RecipeError

# What qrefit does not know goes on to SGLang's parser.
PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


def serve(
    context: typer.Context,
    model: Model,
    recipe: RecipeFile = None,
    linear: Linear = None,
    moe: Moe = None,
    ignore: Ignore = None,
    frozen: Frozen = None,
    scale_rule: ScaleRule = None,
) -> None:
    """Start an SGLang server that a trainer can refit. Other flags, such as --port and --tp-size, go to SGLang."""
    if model.startswith("-"):
        raise RecipeError(f"The model goes before SGLang's flags: qrefit serve MODEL {model} ...")
    from qrefit.engines.sglang import _serve, launch_args
    from qrefit.engines.sglang._flags import parse_flags

    options = (recipe, linear, moe, ignore, frozen, scale_rule)
    chosen = build_recipe(*options) if any(options) else None  # With none, the checkpoint's configuration decides.
    _serve.serve(launch_args(model, chosen, **parse_flags(context.args)))
