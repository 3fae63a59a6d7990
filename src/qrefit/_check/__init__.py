"""The check that an engine computes the trainer's model. docs/check.md gives the method.

1. `rollout`: the engine samples tokens, and scores them again in one pass.
2. `reference`: the trainer scores them with the engine's weights, once plainly and once with an engine's rounding.
3. `verdict`: the engine may be as far from the plain pass as a small multiple of what that rounding did.
"""

from qrefit._check.rollout import Rollout, roll_out
from qrefit._check.subject import Subject
from qrefit._check.verdict import CheckFailed, CheckReport, judge

__all__ = ["CheckFailed", "CheckReport", "Rollout", "Subject", "judge", "roll_out"]
