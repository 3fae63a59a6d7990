"""Turns QAT on and off."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qrefit._errors import QrefitError, RecipeError
from qrefit._formats import get_format
from qrefit._manifest import Manifest
from qrefit._qat import megatron
from qrefit._qat.adapters import BYPASSED, Bypass
from qrefit._qat.coverage import cover
from qrefit._qat.layers import QuantizedForward
from qrefit._qat.megatron.forwards import Forward
from qrefit._qat.scales import InputScales
from qrefit._recipe import Recipe
from qrefit._weights import model_of
from qrefit._weights.scales import OWNER, QAT


@dataclass
class Qat:
    """What a link compares with its engines, and what there is to undo."""

    recipe: Recipe
    weight_only: frozenset[str]
    modules: list[nn.Module]
    covered: frozenset[tuple[str, str, torch.dtype]]  # Each parameter's name, format, and what it is rounded to first.
    merges_lora: bool = False  # Whether it rounds any weight with an adapter in it.

    def remove(self, model: nn.Module) -> None:
        for module in self.modules:
            vars(module).pop(BYPASSED, None)
            if _slot(module) == "forward":
                vars(module).pop("forward", None)
            else:
                vars(module)[_slot(module)] = type(module).forward.__get__(module)
        del vars(model)[QAT]


def enable_qat(
    model: nn.Module | Sequence[nn.Module],
    recipe: Recipe,
    *,
    weight_only: Collection[str] = (),
    config: Any = None,
    merge_lora: bool = True,
) -> None:
    """Makes the model compute with the weights, and round the activations, as an engine under `recipe` does.

    Parameters stay as they are, and gradients pass straight through to them. A second call replaces the first, and
    keeps the activation scales that both have.

    Args:
        model: A transformers model in any wrappers. Add LoRA adapters first. Or a Megatron-Core model, or its chunks.
        recipe: The engine's recipe.
        weight_only: Formats whose kernels leave activations alone, for an engine in which only some do.
        config: For a Megatron model, the checkpoint whose names the recipe uses: a hub id, folder or configuration.
        merge_lora: Round each weight with its adapter in it, as `sync` does. For an engine that gets the adapter from
            `sync_lora`, and adds it to the rounded weight's product, give False.

    Raises:
        RecipeError: The recipe does not suit the model. Nothing has changed.
        QrefitError: The model or one of its adapters is of a kind that QAT cannot cover. Nothing has changed.
    """
    formats = _formats(weight_only)
    if megatron.is_megatron(model):
        if not merge_lora:
            raise QrefitError("`merge_lora` is for PEFT models. Leave it out.")
        megatron.enable(model, recipe, formats, config)
        return
    inner = transformers_model(model, recipe)
    if config is not None:
        raise QrefitError("`config` is for Megatron models. A transformers model has its own: leave it out.")
    forwards, sites = cover(inner, Manifest.resolve(inner, recipe), formats, merges=merge_lora)
    for module, _ in forwards:
        _check_unpatched(module)
    if not forwards:
        recipe._warn_unused(stacklevel=2)
    scales = InputScales(sites)
    if OWNER in vars(inner):
        scales.restore(vars(inner)[OWNER].state())
    disable_qat(inner)
    for module, stand_in in forwards:
        # A bound method can be copied and pickled, and torch.compile does not specialize a graph on its identity.
        vars(module)[_slot(module)] = stand_in.forward
        if isinstance(stand_in, Bypass):
            vars(module)[BYPASSED] = True
    rounded = (each.weights.values() for _, each in forwards if isinstance(each, QuantizedForward))
    covered = frozenset((weight.name, weight.format, weight.dtype) for weights in rounded for weight in weights)
    merges = any(isinstance(each, Bypass) for _, each in forwards)
    vars(inner)[QAT] = Qat(recipe, formats, [module for module, _ in forwards], covered, merges)
    if sites:
        scales.attach(inner)


def _formats(weight_only: Any) -> frozenset[str]:
    names = [weight_only] if isinstance(weight_only, str) else weight_only
    if not isinstance(names, Iterable):
        raise RecipeError(f"weight_only is {repr(weight_only)[:60]}. Give a list of formats, such as ['mxfp4'].")
    return frozenset(get_format(name).name for name in names)


def disable_qat(model: nn.Module | Sequence[nn.Module]) -> None:
    """Undoes `enable_qat` and `calibrate`: the model computes in full precision, and has no activation scales."""
    if megatron.is_megatron(model):
        megatron.disable(model)
        return
    inner = transformers_model(model, Recipe())
    if QAT in vars(inner):
        vars(inner)[QAT].remove(inner)
    if OWNER in vars(inner):
        vars(inner)[OWNER].detach(inner)


@contextmanager
def suspended(model: nn.Module | Sequence[nn.Module]) -> Iterator[None]:
    """Within this the model computes in full precision and observes nothing. Its QAT and its scales stay."""
    chunks = [model] if isinstance(model, nn.Module) else model
    modules = (module for chunk in chunks for module in chunk.modules())
    stand_ins = {module: vars(module)[_slot(module)] for module in modules if _has_qat(module)}
    try:
        for module in stand_ins:
            vars(module)[_slot(module)] = type(module).forward.__get__(module)
        yield
    finally:
        for module, forward in stand_ins.items():
            vars(module)[_slot(module)] = forward


def _has_qat(module: nn.Module) -> bool:
    owner = getattr(vars(module).get(_slot(module)), "__self__", None)
    return isinstance(owner, QuantizedForward | Bypass | Forward)


def transformers_model(model: object, recipe: object) -> Any:
    """The model inside its wrappers, once both arguments are known to be of the right kind."""
    if not isinstance(recipe, Recipe):
        raise RecipeError(f"The recipe is a {type(recipe).__name__}. Pass a qrefit.Recipe, or Recipe.load(path).")
    inner = model_of(model)
    if inner is None:
        raise QrefitError(
            f"A {type(model).__name__} holds no transformers model. Pass the whole model, in any wrappers."
        )
    return inner


def _slot(module: nn.Module) -> str:
    """With a `device_map`, Accelerate has its own `forward`, which moves the inputs and calls this one."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _check_unpatched(module: nn.Module) -> None:
    present = vars(module).get(_slot(module))
    if present is None or _has_qat(module):
        return
    if getattr(present, "__func__", None) is not type(module).forward:
        raise QrefitError(
            f"Something has replaced the forward pass of a {type(module).__name__} that the recipe quantizes, and QAT "
            "would discard it. Leave that patch out for these layers, or add them to the recipe's `ignore`."
        )
