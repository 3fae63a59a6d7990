"""The user's `weights`, whatever holds them, as the named tensors that the model really computes with."""

from qrefit._weights.checkpoint import Checkpoint
from qrefit._weights.names import unwrap_name
from qrefit._weights.tensors import NamedTensors, model_of, named_tensors

__all__ = ["Checkpoint", "NamedTensors", "model_of", "named_tensors", "unwrap_name"]
