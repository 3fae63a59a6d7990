"""`qrefit selftest`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qrefit._cli.options import Ignore, Json, Linear, Moe, RecipeFile, ScaleRule, build_recipe
from qrefit._cli.reporting import err, out, print_json, printable
from qrefit._cli.serve import EngineName, checked_engine

if TYPE_CHECKING:
    from qrefit._selftest.engine import Engine

Model = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="MODEL", help="Test a shrunken random copy of this folder's or hub id's architecture."
    ),
]
Syncs = Annotated[int, typer.Option(min=0, metavar="N", help="Then sync N more times, and compare memory and handles.")]
Timeout = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="A first start compiles kernels for minutes.")]
Logs = Annotated[Path | None, typer.Option(metavar="FOLDER", help="Keep the engines' output here.")]


def _engine(name: str, flags: list[str]) -> tuple["Engine", dict[str, Any]]:
    """The engine, and the keywords that its own parser makes of the flags."""
    if name == "vllm":
        from qrefit._selftest.on_vllm import OnVllm
        from qrefit.engines import _vllm

        return OnVllm(), _vllm.parse_flags(flags)
    from qrefit._selftest.on_sglang import OnSGLang
    from qrefit.engines.sglang._flags import parse_flags

    return OnSGLang(), parse_flags(flags)


def selftest(
    context: typer.Context,
    model: Model = None,
    recipe: RecipeFile = None,
    linear: Linear = None,
    moe: Moe = None,
    ignore: Ignore = None,
    scale_rule: ScaleRule = None,
    engine: EngineName = "sglang",
    syncs: Syncs = 0,
    timeout: Timeout = 1800,
    logs: Logs = None,
    json: Json = False,
) -> None:
    """Refit a tiny model A, B, A in an engine on this GPU, against cold loads and transformers.

    Other flags go to the engine.
    """
    from qrefit._selftest import EngineFailed, run_selftest

    chosen = build_recipe(recipe, linear, moe, ignore, None, scale_rule)
    try:
        with err.status("Starting three engines"):
            kind, flags = _engine(checked_engine(engine), context.args)
            outcome = run_selftest(kind, chosen, flags, model=model, syncs=syncs, timeout=timeout, logs=logs)
    except EngineFailed as failure:
        for line in failure.log:
            err.print(printable(line), style="dim", soft_wrap=True)
        raise
    if json:
        print_json({kind.name: kind.version, **dataclasses.asdict(outcome)})
    else:
        backends = [f"{name}={value}" for name, value in outcome.backends.items() if value != "auto"]
        formats = [f"{setting}={outcome.recipe[setting] or 'bf16'}" for setting in ("linear", "moe")]
        out.print(
            f"{kind.title} {kind.version} on {outcome.device}: {', '.join([outcome.model, *formats, *backends])}",
            soft_wrap=True,
        )
        width = max(len(check.name) for check in outcome.checks)
        for check in outcome.checks:
            line = f"{'ok  ' if check.passed else 'FAIL'}  {check.name:{width}}  {printable(check.detail)}"
            out.print(line, style=None if check.passed else "red", soft_wrap=True)
        out.print(f"{'Passed' if outcome.passed else 'Failed'}. A sync took {outcome.sync_seconds:.3f} s.")
    if not outcome.passed:
        raise typer.Exit(1)
