"""The adapter for vLLM. It acts only in an engine that was started with the arguments of `launch`.

`front` and `offline` are the transaction's hosts, in the process that takes the requests. All that depends on vLLM's
private names is in `internals`.
"""

import importlib.metadata
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from qrefit._errors import QrefitError

if TYPE_CHECKING:
    from qrefit._recipe import Recipe

# The name of the plugin, of its model loader and of its weight-transfer engine.
NAME = "qrefit"
LOGGER = "vllm.qrefit"  # vLLM shows only the lines of its own loggers.
# The releases that the tests have passed on, newest first.
TESTED = ("0.35.0", "0.24.0")


def require_vllm() -> str:
    """The installed version."""
    try:
        return importlib.metadata.version("vllm").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise QrefitError(f"vLLM is not installed. Run `pip install vllm=={TESTED[0]}`.") from None


@contextmanager
def naming_what_is_missing() -> Iterator[None]:
    """For code that looks up vLLM's private names. Any release that has them all is accepted."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise QrefitError(
            f"vLLM {require_vllm()} lacks something that qrefit needs ({error}). Install vLLM {' or '.join(TESTED)}."
        ) from error


def warn_if_untested() -> None:
    if (installed := require_vllm()) not in TESTED:
        warnings.warn(
            f"qrefit is not tested with vLLM {installed}. An error will name whatever it lacks. "
            "Run `qrefit selftest --engine vllm` once, and `link.check` after the first sync.",
            stacklevel=2,
        )


def register() -> None:
    """vLLM's entry point. It runs in stock engines too, which must start even in a release that qrefit cannot refit."""
    try:
        with naming_what_is_missing():
            from qrefit.engines._vllm.internals import plugin

            plugin.install()
    except QrefitError as error:
        logging.getLogger(LOGGER).warning("qrefit cannot refit this engine. %s", error)


def serve(model: str, recipe: "Recipe | None", flags: Sequence[str]) -> None:
    """Runs vLLM's HTTP server in this process, with its own `flags`, until it is told to stop."""
    require_vllm()
    with naming_what_is_missing():
        from qrefit.engines._vllm.internals import command_line

    command_line.serve(model, recipe, flags)


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """The keywords of `vllm.LLM` that these flags set, and no defaults."""
    require_vllm()
    with naming_what_is_missing():
        from qrefit.engines._vllm.internals import command_line

    return command_line.parse_flags(flags)
