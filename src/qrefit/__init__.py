"""Quantize a trainer's weights and refit a live rollout engine with them, as one transaction."""

from qrefit._errors import EngineBlocked, QrefitError, RecipeError, SyncError
from qrefit._formats import QuantizedTensor
from qrefit._quantize import fake_quantize, quantize

__all__ = ["EngineBlocked", "QrefitError", "QuantizedTensor", "RecipeError", "SyncError", "fake_quantize", "quantize"]
