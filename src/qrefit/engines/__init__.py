"""Adapters for rollout engines."""
