"""Launches vLLM so that qrefit can refit it."""

from qrefit.engines._vllm.launch import launch_args
from qrefit.engines._vllm.route import Middleware

__all__ = ["Middleware", "launch_args"]
