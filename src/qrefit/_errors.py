"""The errors that qrefit raises. Each message names the tensor or setting, the cause and the remedy."""


class QrefitError(Exception):
    """Base class of every error that qrefit raises on purpose."""


class RecipeError(QrefitError, ValueError):
    """A recipe or setting is malformed, or does not suit the model, the engine or the other side's recipe."""


class SyncError(QrefitError):
    """A sync or a verification failed. The message says what the engine now serves."""


class EngineBlocked(QrefitError):
    """The engine holds no whole version of the weights, and refuses to generate until a sync succeeds."""
