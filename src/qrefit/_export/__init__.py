"""Quantized checkpoints: as a stream of tensors, and as a folder."""

from qrefit._export.checkpoint import save
from qrefit._export.tensors import export

__all__ = ["export", "save"]
