"""Launches SGLang so that qrefit can refit it."""

from qrefit.engines.sglang._launch import launch_args

__all__ = ["launch_args"]
