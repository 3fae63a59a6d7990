"""The check that an engine computes the trainer's model. docs/check.md gives the method.

1. `rollout`: each engine samples tokens, and scores them again in one pass.
2. `reference`: the trainer scores them with the engine's weights, plainly and with an engine's rounding.
3. `rivals`: it also scores them as a few wrong models would.
4. `verdict`: an engine must be about as near to the plain pass as rounding explains, and nearer than to any rival.
"""

from qrefit._check.rollout import Rollout, roll_out
from qrefit._check.subject import Subject
from qrefit._check.verdict import CheckFailed, CheckReport, judge

__all__ = ["CheckFailed", "CheckReport", "Rollout", "Subject", "judge", "roll_out"]
