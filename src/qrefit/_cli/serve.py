"""`qrefit serve`."""

from typing import Annotated

import typer

from qrefit._cli.options import Frozen, Ignore, Linear, Model, Moe, RecipeFile, ScaleRule, build_recipe
from qrefit._errors import RecipeError

# What qrefit does not know goes on to the engine's parser.
PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
_ENGINES = {"sglang": "SGLang", "vllm": "vLLM"}

EngineName = Annotated[str, typer.Option(metavar="NAME", help="sglang or vllm.")]


def checked_engine(name: str) -> str:
    if (engine := name.strip().lower()) not in _ENGINES:
        raise RecipeError(f"--engine is {engine!r}. Choose one of {', '.join(_ENGINES)}.")
    return engine


def serve(
    context: typer.Context,
    model: Model,
    recipe: RecipeFile = None,
    linear: Linear = None,
    moe: Moe = None,
    ignore: Ignore = None,
    frozen: Frozen = None,
    scale_rule: ScaleRule = None,
    engine: EngineName = "sglang",
) -> None:
    """Start a server that a trainer can refit. Other flags, such as --port and --tp-size, go to the engine."""
    engine = checked_engine(engine)
    if model.startswith("-"):
        raise RecipeError(f"The model goes before {_ENGINES[engine]}'s flags: qrefit serve MODEL {model} ...")
    options = (recipe, linear, moe, ignore, frozen, scale_rule)
    if engine == "vllm":
        from qrefit.engines import _vllm

        _vllm.serve(model, build_recipe(*options), context.args)
        return
    from qrefit._cli import sglang_server
    from qrefit.engines.sglang import launch_args
    from qrefit.engines.sglang._flags import parse_flags

    chosen = build_recipe(*options) if any(options) else None  # With none, the checkpoint's configuration decides.
    sglang_server.serve(launch_args(model, chosen, **parse_flags(context.args)))
