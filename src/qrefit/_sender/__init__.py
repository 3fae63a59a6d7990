"""Weights to buckets."""

from qrefit._sender.sender import Sender, Source, quantized_runs

__all__ = ["Sender", "Source", "quantized_runs"]
