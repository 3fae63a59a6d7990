"""Quantize a trainer's weights and refit a live rollout engine with them, as one transaction."""

from importlib import import_module
from typing import TYPE_CHECKING

# Each public name is listed twice: here for type checkers, and in `_HOMES` for Python.
if TYPE_CHECKING:
    from qrefit._connect import connect as connect
    from qrefit._errors import EngineBlocked as EngineBlocked
    from qrefit._errors import QrefitError as QrefitError
    from qrefit._errors import RecipeError as RecipeError
    from qrefit._errors import SyncError as SyncError
    from qrefit._export import export as export
    from qrefit._export import save as save
    from qrefit._formats import QuantizedTensor as QuantizedTensor
    from qrefit._link import Link as Link
    from qrefit._link import SyncReport as SyncReport
    from qrefit._mismatch.k3 import k3 as k3
    from qrefit._qat import calibrate as calibrate
    from qrefit._qat import disable_qat as disable_qat
    from qrefit._qat import enable_qat as enable_qat
    from qrefit._quantize import fake_quantize as fake_quantize
    from qrefit._quantize import quantize as quantize
    from qrefit._recipe import Recipe as Recipe
    from qrefit.engines._embedded import EmbeddedEngine as EmbeddedEngine

# A name is imported when it is first used, so that `qrefit --help` does not wait for torch.
_HOMES = {
    "EmbeddedEngine": "engines._embedded",
    "EngineBlocked": "_errors",
    "Link": "_link",
    "QrefitError": "_errors",
    "QuantizedTensor": "_formats",
    "Recipe": "_recipe",
    "RecipeError": "_errors",
    "SyncError": "_errors",
    "SyncReport": "_link",
    "calibrate": "_qat",
    "connect": "_connect",
    "disable_qat": "_qat",
    "enable_qat": "_qat",
    "export": "_export",
    "fake_quantize": "_quantize",
    "k3": "_mismatch.k3",
    "quantize": "_quantize",
    "save": "_export",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name in ("compat", "engines"):
            return import_module(f"qrefit.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'qrefit' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"qrefit.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
