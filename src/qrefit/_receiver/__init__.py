"""Buckets to live storage: the engine's own cold load, repeated one layer at a time."""

from qrefit._receiver.adapter import Adapter
from qrefit._receiver.blank import Blank
from qrefit._receiver.guards import explain_failed_load
from qrefit._receiver.late import repeat_in_place
from qrefit._receiver.probe import probe_parts
from qrefit._receiver.receiver import Receiver

__all__ = ["Adapter", "Blank", "Receiver", "explain_failed_load", "probe_parts", "repeat_in_place"]
