"""Weights to buckets."""

from qrefit._sender.packer import Bucket
from qrefit._sender.sender import Sender, quantized_runs

__all__ = ["Bucket", "Sender", "quantized_runs"]
