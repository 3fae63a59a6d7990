"""The errors that qrefit raises. Each message names the tensor or setting, the cause and the remedy."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class EngineStatus:
    """What a link last heard from one engine.

    Attributes:
        name: Its URL, or what kind of engine it is if it has none.
        state: `unknown` if it, or one of its ranks, did not answer.
        version: None if it is blocked, or if that is not known.
    """

    name: str
    state: Literal["serving", "updating", "blocked", "unknown"]
    version: int | None


class QrefitError(Exception):
    """Base class of every error that qrefit raises on purpose."""


class RecipeError(QrefitError, ValueError):
    """A recipe or setting is malformed, or does not suit the model, the engine or the other side's recipe."""


class SyncError(QrefitError):
    """A sync or a verification failed. The message says what the engine now serves.

    Attributes:
        engines: The `name`, `state` and `version` of each of the link's engines, in the order in which they were given.
    """

    engines: tuple[EngineStatus, ...] = ()


class EngineBlocked(QrefitError):
    """The engine holds no whole version of the weights, and refuses to generate until a sync succeeds."""
