"""Walks a module through its wrappers. A plain model costs one pass over its dictionaries."""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from qrefit._errors import QrefitError
from qrefit._storage import values_of
from qrefit._weights.derived import WEIGHT_HOOKS, is_sharded, merged, stand_in
from qrefit._weights.names import WRAPPED

# A tensor under its name, or, under a prefix, how to make the plain module that stands there.
Found = tuple[str, torch.Tensor | Callable[[], nn.Module]]


def model_of(weights: object) -> Any:
    """The transformers model inside any wrappers, or None."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or not isinstance(weights, nn.Module):
        return None
    return next((module for module in weights.modules() if isinstance(module, base)), None)


def require_runnable(model: nn.Module) -> None:
    """Raises if a tensor's storage was freed. A forward pass through it would crash the process."""
    tensor: Any
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_meta:  # Accelerate's offloading loads such a tensor for each pass.
            values_of(tensor.to_local() if is_sharded(tensor) else tensor, name)


def walk(module: Any, prefix: str, found: list[Found]) -> list[Found]:
    """Adds to `found` what `state_dict()` would hold if the module had never been wrapped or adapted."""
    kind = _kind(module.__class__)
    children = module._modules
    if kind == "adapter":
        found.append((prefix, partial(merged, module, prefix[:-1])))
    elif kind is not None:
        walk(_inside(module, kind), prefix, found)
    elif "parametrizations" in children or (
        module._forward_pre_hooks and any(isinstance(hook, WEIGHT_HOOKS) for hook in module._forward_pre_hooks.values())
    ):
        found.append((prefix, partial(stand_in, module, prefix)))
    else:
        for name, tensor in module._parameters.items():
            if tensor is not None:
                found.append((prefix + name, tensor))
        for name, tensor in module._buffers.items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                found.append((prefix + name, tensor))
        for name, child in children.items():
            if child is not None:
                walk(child, prefix if name in WRAPPED else f"{prefix}{name}.", found)
    return found


# By name, so that neither PEFT nor FSDP is imported for a model that does not use it.
_KINDS = {
    ("torch", "DistributedDataParallel"): "parallel",
    ("torch", "DataParallel"): "parallel",
    ("torch", "FullyShardedDataParallel"): "flat",
    ("peft", "PeftModel"): "peft",
    ("peft", "PeftMixedModel"): "peft",
    ("peft", "BaseTuner"): "tuner",
    ("peft", "BaseTunerLayer"): "adapter",
    ("peft", "ModulesToSaveWrapper"): "saved",
    ("peft", "TrainableTokensWrapper"): "tokens",
}


@lru_cache(maxsize=1024)
def _kind(cls: type) -> str | None:
    keys = ((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
    return next((_KINDS[key] for key in keys if key in _KINDS), None)


def _inside(wrapper: Any, kind: str) -> nn.Module:
    """The module that a wrapper's forward pass calls."""
    if kind == "peft":
        if any(config.is_prompt_learning for config in wrapper.peft_config.values()):
            raise QrefitError(
                "This PEFT model learns a prompt or a prefix, which no weight of the base model can hold. "
                "Use an adapter that PEFT can merge, such as LoRA or DoRA."
            )
        return wrapper.base_model
    if kind == "tuner":
        return wrapper.model
    if kind == "tokens":
        return wrapper.token_adapter
    if kind == "saved":
        active = [] if wrapper.disable_adapters else wrapper.active_adapters
        if active and all(name in wrapper.modules_to_save for name in active):
            return wrapper.modules_to_save[active[0]]
        return wrapper.original_module
    if kind == "flat" and wrapper.training_state.name != "SUMMON_FULL_PARAMS":
        raise QrefitError(
            "FullyShardedDataParallel keeps its weights flattened. Pass its full state_dict(), make this call inside "
            "summon_full_params(), or shard the model with fully_shard()."
        )
    return wrapper.module
