"""Which releases of TRL the trainers fit."""

import importlib.metadata
import warnings

from packaging.version import Version

_TESTED = (1, 21)
_INSTALL = "pip install 'trl=={}.{}.*'".format(*_TESTED)


def require_trl() -> None:
    """The trainers replace private methods of TRL's, so an older release is an error and a newer one a warning."""
    try:
        version = Version(importlib.metadata.version("trl"))
    except importlib.metadata.PackageNotFoundError:
        raise ModuleNotFoundError(f"qrefit's TRL trainers need TRL. Run: {_INSTALL}", name="trl") from None
    if version.release[:2] < _TESTED:
        raise ImportError(f"TRL {version} is older than qrefit's trainers can extend. Run: {_INSTALL}", name="trl")
    if version.release[:2] > _TESTED:
        warnings.warn(
            f"qrefit has not been tested with TRL {version}, whose private methods it replaces. If a run fails, or "
            f"logs no importance sampling ratios, run: {_INSTALL}",
            stacklevel=3,
        )
