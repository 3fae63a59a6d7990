"""Faults of an engine, planted in a copy of the trainer's model: either way the two then compute different things."""

import copy

import torch
from transformers.activations import ACT2FN


def swap_gate_and_up(model):
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "gate_up_proj.weight", "input_linear.weight")):
            weight.copy_(weight.roll(weight.shape[-2] // 2, -2))
        elif name.endswith("gate_proj.weight"):
            up = model.get_parameter(name.replace("gate_proj", "up_proj"))
            weight.data, up.data = up.data, weight.data


def another_activation(model):
    for name, module in list(model.named_modules()):
        for attribute in ("act_fn", "activation_fn", "activation"):
            if callable(getattr(module, attribute, None)) and "visual" not in name:
                is_gelu = "gelu" in type(getattr(module, attribute)).__name__.lower()
                setattr(module, attribute, ACT2FN["silu" if is_gelu else "gelu"])


def stale_router(model):
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith((".gate.weight", ".router.weight", ".router.layer.weight")):
            weight.copy_(torch.randn(weight.shape, generator=generator) * float(weight.std()))


def changed(model, fault):
    model = copy.deepcopy(model)
    with torch.no_grad():
        fault(model)
    return model
