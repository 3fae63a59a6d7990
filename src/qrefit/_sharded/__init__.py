"""Syncs from a trainer whose ranks each hold a part of the weights, and quantize it before it is gathered."""

from qrefit._sharded.connect import connect_ranks
from qrefit._sharded.ranks import Ranks
from qrefit._sharded.sender import ShardedSender

__all__ = ["Ranks", "ShardedSender", "connect_ranks"]
