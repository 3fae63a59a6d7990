"""One stream of named tensors from a mapping, an iterable, or a module in any wrappers."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import nn

from qrefit._errors import QrefitError
from qrefit._storage import values_of
from qrefit._weights.checkpoint import Checkpoint
from qrefit._weights.derived import WEIGHT_HOOKS, is_sharded, merged, stand_in, whole
from qrefit._weights.names import WRAPPED, refuse_ingredient
from qrefit._weights.scales import OWNER, STATE_KEY, Handover, is_state
from qrefit._weights.ties import still_tied

Pair = tuple[str, torch.Tensor]
# A tensor under its name, or, under a prefix, how to make the plain module that stands there.
Found = tuple[str, torch.Tensor | Callable[[], nn.Module]]

_PLAIN = (nn.Parameter, torch.Tensor)
_EXPECTED = "weights must be a module, a mapping of names to tensors, or an iterable of (name, tensor) pairs"


class NamedTensors(NamedTuple):
    """The user's weights. `items` can be read once, and its tensors may require gradients.

    Their memory is not checked: nothing may read one before `values_of` or `all_ordinary` has.
    """

    items: Iterable[Pair]
    borrowed: bool  # A tensor may change, or should be let go, once the next is asked for.
    input_scales: dict[str, torch.Tensor]  # NVFP4 activation scales by `Entry.name`: float32, [count] or [].
    # A stream's are there once its first tensor has been read.


def named_tensors(weights: Any) -> NamedTensors:
    """The tensors that `weights` computes with. Adapters are merged and shards gathered, one tensor at a time."""
    handover = weights if isinstance(weights, Handover) else Handover(weights)
    weights = handover.weights
    if isinstance(weights, NamedTensors):
        return weights
    if isinstance(weights, nn.Module):
        return _of_module(weights, handover)
    if isinstance(weights, dict) and _is_plain(weights):
        return NamedTensors(weights.items(), False, handover.scales)
    if isinstance(weights, Checkpoint):
        for name in [name for name in weights if is_state(name)][:1]:
            handover.take_tensor(weights[name])
        return NamedTensors((pair for pair in weights.items() if not is_state(pair[0])), False, handover.scales)
    if isinstance(weights, Mapping) and not isinstance(weights, dict):
        # Its tensors are read when they are asked for, and its scales are needed first.
        names = sorted(weights, key=lambda name: not is_state(str(name)))
        pairs: Iterable[Any] = ((name, weights[name]) for name in names)
    else:
        pairs = weights.items() if isinstance(weights, dict) else weights
    if isinstance(weights, str | bytes | PathLike | torch.Tensor) or not isinstance(weights, Iterable):
        raise QrefitError(f"{_EXPECTED}, not a {type(weights).__name__}.")
    if isinstance(weights, dict | list | tuple):
        pairs = checked = [_checked(pair) for pair in pairs]
        for place in [place for place, (name, _) in enumerate(checked) if name.endswith(STATE_KEY)][:1]:
            handover.take_tensor(checked.pop(place)[1], (tensor for _, tensor in checked))
        if not any(type(tensor) not in _PLAIN and is_sharded(tensor) for _, tensor in checked):
            return NamedTensors(checked, False, handover.scales)
    items = ((name, whole(tensor, name)) for name, tensor in handover.sift(map(_checked, pairs)))
    return NamedTensors(items, True, handover.scales)


def _is_plain(weights: dict[Any, Any]) -> bool:
    """Whether nothing below would find anything. No loop here runs in Python, since an MoE has many tensors."""
    if not (set(map(type, weights)) <= {str} and set(map(type, weights.values())) <= set(_PLAIN)):
        return False
    names = "\n".join(weights)
    return STATE_KEY not in names and "lora_" not in names


def _checked(pair: Any) -> Pair:
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
        raise QrefitError(f"{_EXPECTED}, but one item is a {type(pair).__name__} that is no such pair.")
    name, tensor = pair
    if not isinstance(tensor, torch.Tensor):
        raise QrefitError(f"{name} is a {type(tensor).__name__}, not a tensor: {_EXPECTED}.")
    if tensor.is_meta:
        raise QrefitError(f"{name} is on the meta device and has no values. Load it, or bring it back if offloaded.")
    if "lora_" in name:
        refuse_ingredient(name)
    return name, tensor


def _of_module(module: nn.Module, handover: Handover) -> NamedTensors:
    found: list[Any] = walk(module, "", [])
    model = model_of(module)
    if (owner := getattr(model, OWNER, None)) is not None:
        found = [(name, value) for name, value in found if not is_state(name)]
        handover.take(owner.state(), owner, module.parameters())
    ties = getattr(model, "all_tied_weights_keys", None)
    stored = all(type(value) in _PLAIN and not value.is_meta for _, value in found)
    items = found if stored else _computed(found)
    if ties:
        items = still_tied(items, ties)
    return NamedTensors(list(items) if stored else items, not stored, handover.scales)


def _computed(found: list[Found]) -> Iterator[Pair]:
    for name, value in found:
        if isinstance(value, torch.Tensor):
            yield _checked((name, whole(value, name)))
        else:
            yield from _computed(walk(value(), name, []))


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
    kind = kind_of(module.__class__)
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
def kind_of(cls: type) -> str | None:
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
