"""Quantization-aware training: a model that computes with the numbers that its rollout engine has."""

from qrefit._qat.calibration import calibrate
from qrefit._qat.switch import disable_qat, enable_qat

__all__ = ["calibrate", "disable_qat", "enable_qat"]
