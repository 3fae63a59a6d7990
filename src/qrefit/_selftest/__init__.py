"""Refits a real engine A, B, A on this host's GPU and back ends, and compares it with cold loads of each."""

from qrefit._selftest.judge import Check
from qrefit._selftest.run import EngineFailed, Outcome, run_selftest

__all__ = ["Check", "EngineFailed", "Outcome", "run_selftest"]
