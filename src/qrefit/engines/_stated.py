"""For the formats that a checkpoint's or a user's `quantization_config` states."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from qrefit._errors import RecipeError
from qrefit._manifest import Manifest
from qrefit._manifest.choice import summary


@contextmanager
def allowing_unused_patterns() -> Iterator[None]:
    """Published ignore lists name draft heads and towers that the manifest does not hold."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ignore` has a pattern that matches nothing")
        yield


def require_same_formats(manifest: Manifest, stated: Manifest, where: str, remedy: str) -> None:
    theirs = stated.entries
    pairs = [(ours, other) for ours, other in zip(manifest.entries, theirs, strict=True) if ours.format != other.format]
    if pairs:
        kind = pairs[0][0].format, pairs[0][1].format
        names = summary(ours.name for ours, other in pairs if (ours.format, other.format) == kind)
        raise RecipeError(
            f"{where} has {kind[1] or 'full precision'} where {kind[0] or 'full precision'} is asked for: {names}. "
            f"{remedy}"
        )
