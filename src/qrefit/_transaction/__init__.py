"""The engine's side of a refit: one coordinator that owns the state, and a rank for each receiver."""

from qrefit._transaction.coordinator import Coordinator, Host
from qrefit._transaction.local import LocalEngine
from qrefit._transaction.rank import Rank

__all__ = ["Coordinator", "Host", "LocalEngine", "Rank"]
