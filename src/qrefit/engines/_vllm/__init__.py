"""An experimental adapter for vLLM. It acts only in a server that `qrefit serve --engine vllm` started.

`front` is the transaction's host in the API server's process. All that depends on vLLM's private names is in
`internals`.
"""

import importlib.metadata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from qrefit._errors import QrefitError

if TYPE_CHECKING:
    from qrefit._recipe import Recipe

# The name of the model loader and of the weight-transfer engine.
NAME = "qrefit"
VERSION = "0.35.0"
INTERNALS = f"{__name__}.internals"


def register() -> None:
    """vLLM's entry point. It runs in every engine, so it names the class and leaves its import to those that use it."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    with suppress(ValueError):  # vLLM may load a plugin twice.
        WeightTransferEngineFactory.register_engine(NAME, INTERNALS, "Transfer")


def serve(model: str, recipe: "Recipe", flags: Sequence[str]) -> None:
    """Runs vLLM's HTTP server in this process, with its own `flags`, until it is told to stop."""
    try:
        installed = importlib.metadata.version("vllm").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise QrefitError(f"vLLM is not installed. Run `pip install vllm=={VERSION}`.") from None
    if installed != VERSION:
        warnings.warn(f"qrefit's adapter is written for vLLM {VERSION}, and this is {installed}.", stacklevel=2)
    from qrefit.engines._vllm import internals

    internals.serve(model, recipe, flags)
