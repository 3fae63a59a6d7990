"""Launches SGLang so that qrefit can refit it."""
