"""Quantize a trainer's weights and refit a live rollout engine with them, as one transaction."""

from qrefit._errors import EngineBlocked, QrefitError, RecipeError, SyncError

__all__ = ["EngineBlocked", "QrefitError", "RecipeError", "SyncError"]
