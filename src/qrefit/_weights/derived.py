"""Weights that a module does not store but computes: from shards, from parametrizations, from adapters.

Nothing here changes the user's model.
"""

import sys
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from qrefit._errors import QrefitError
from qrefit._storage import values_of

WEIGHT_HOOKS = (WeightNorm, SpectralNorm, prune.BasePruningMethod)


def is_sharded(tensor: torch.Tensor) -> bool:
    # A process that has a DTensor has imported its module, which is too slow to import for those that have none.
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and isinstance(tensor, dtensor)


def whole(tensor: Any, name: str) -> torch.Tensor:
    """All of a tensor. For a DTensor that is a collective call, which every rank must make in the same order."""
    if not is_sharded(tensor):
        return tensor
    tensor = tensor.detach()
    values_of(tensor.to_local(), name)  # The collective would read a freed shard as blindly as a kernel.
    return tensor.full_tensor()


@torch.no_grad()
def stand_in(module: nn.Module, prefix: str, *, writable: bool = False) -> Any:
    """A copy of a module's tree whose weights are whole, ordinary parameters. It shares storage unless `writable`.

    `copy.deepcopy` will not do: FSDP refuses it, and through a hook it can copy the entire model.
    """
    copy: Any = object.__new__(parametrize.type_before_parametrizations(module))
    vars(copy).update({k: v.copy() if isinstance(v, dict | list | set) else v for k, v in vars(module).items()})
    # In training mode, reading a spectrally normalized weight advances its power iteration.
    copy.training = False
    copy._modules = {
        name: None if child is None else stand_in(child, f"{prefix}{name}.", writable=writable)
        for name, child in module._modules.items()
    }
    for tensors in (copy._parameters, copy._buffers):
        for name, tensor in tensors.items():
            if tensor is not None:
                value = values_of(whole(tensor, prefix + name), prefix + name).detach()
                # Gathering makes no copy of a DTensor that is replicated, or sharded over one rank.
                value = value.clone() if writable else value
                tensors[name] = nn.Parameter(value, requires_grad=False) if tensors is copy._parameters else value

    computed = {name: steps() for name, steps in copy._modules.pop("parametrizations", {}).items()}
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            name, value, suffixes = hook.name, hook.compute_weight(copy), "g v"
        elif isinstance(hook, SpectralNorm):
            name, value, suffixes = hook.name, hook.compute_weight(copy, do_power_iteration=False), "orig u v"
        elif isinstance(hook, prune.BasePruningMethod):
            name, value, suffixes = hook._tensor_name, hook.apply_mask(copy), "orig mask"
        else:
            continue
        computed[name] = value
        for attribute in (name, *(f"{name}_{suffix}" for suffix in suffixes.split())):
            delattr(copy, attribute)
    copy._forward_pre_hooks = {}
    copy._parameters.update({name: nn.Parameter(value, requires_grad=False) for name, value in computed.items()})
    return copy


def merged(layer: nn.Module, name: str) -> nn.Module:
    """The plain module that computes what a PEFT layer does, made by PEFT's own merge on a stand-in."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    def merge(inner: nn.Module) -> nn.Module:
        if not isinstance(inner, BaseTunerLayer):
            return inner
        module: Any = inner
        # Adapters on several parameters of one module are nested.
        module.base_layer = merge(module.base_layer)
        # These are the branches of PEFT's forward pass.
        if module.disable_adapters:
            if module.merged:
                module.unmerge()
        elif not module.merged:
            module.merge()
        return module.base_layer

    copy = stand_in(layer, f"{name}.", writable=True)
    try:
        with torch.no_grad(), torch.autocast(next(copy.parameters()).device.type, enabled=False):
            return merge(copy)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        raise QrefitError(
            f"The adapter on {name} cannot be merged into its weight ({error}), and an engine takes only whole "
            "weights. Use an adapter that PEFT can merge, such as LoRA or DoRA."
        ) from error
