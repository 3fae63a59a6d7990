"""How commands speak: results on stdout; progress, warnings and errors on stderr, one line each."""

import functools
import json
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from qrefit._errors import QrefitError

P = ParamSpec("P")

# Names, patterns and a model's answers are the user's text, never markup. Style with `rich.text.Text` or `style=`.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def print_json(value: Any) -> None:
    """Writes the one JSON document that `--json` promises."""
    typer.echo(json.dumps(value, indent=2))


def progress() -> Progress:
    """Progress bars that show only on a terminal, and vanish when done."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    return Progress(*columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False)


def printable(text: object) -> str:
    """`text` on one line, with no character that a terminal would take as a command."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(text).split()))


def _say(label: str, message: object, style: str) -> None:
    err.print(f"{label}: {printable(message)}", style=style, soft_wrap=True)


class _WarningLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say("warning", record.getMessage(), "yellow")


def reported(command: Callable[P, None]) -> Callable[P, None]:
    """Wraps a command so that a user's mistake ends it with one line and status 1. A bug keeps its traceback."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        logger, handler = logging.getLogger("qrefit"), _WarningLines(logging.WARNING)
        logger.addHandler(handler)
        warn_once = functools.cache(functools.partial(_say, "warning", style="yellow"))
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
                command(*args, **kwargs)
        except BrokenPipeError:
            raise  # Typer ends quietly when the reader, such as `head`, has gone.
        except (QrefitError, OSError) as error:
            if os.environ.get("QREFIT_TRACEBACK"):
                raise
            _say("error", error, "red")
            raise typer.Exit(1) from None
        finally:
            logger.removeHandler(handler)

    return run
