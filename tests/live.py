"""Comparisons of an embedded engine's live storage."""

import torch


def live_bytes(engine):
    return {name: t.reshape(-1).view(torch.uint8).to("cpu", copy=True) for name, t in engine.live_tensors().items()}


def addresses(engine):
    return {name: tensor.data_ptr() for name, tensor in engine.live_tensors().items()}


def differing(first, second):
    """The names under which two results of `live_bytes` differ."""
    assert first.keys() == second.keys()
    return [name for name in first if not torch.equal(first[name], second[name])]
