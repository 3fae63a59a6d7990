"""A link: the trainer's side of a sync, a verification or a check."""

from qrefit._link.link import Link
from qrefit._link.report import SyncReport

__all__ = ["Link", "SyncReport"]
