"""A reference engine in this process: a transformers model whose quantized layers keep only packed weights.

It is built, loaded and post-processed as serving engines are, so that it meets the receiver with the same hazards.
"""

from qrefit.engines._embedded.engine import EmbeddedEngine

__all__ = ["EmbeddedEngine"]
