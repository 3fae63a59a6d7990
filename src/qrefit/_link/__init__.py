"""What a trainer calls."""

from qrefit._link.connect import connect
from qrefit._link.link import Link
from qrefit._link.report import SyncReport

__all__ = ["Link", "SyncReport", "connect"]
