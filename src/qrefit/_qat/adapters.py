"""LoRA under QAT. An engine gets the merged weight, quantized, so the trainer merges before it rounds."""

import warnings
from typing import Any

import torch
from torch import nn

from qrefit._errors import QrefitError

# A PEFT layer, and the name of one of its adapters.
Delta = tuple[Any, str]
# Marks a PEFT layer that has a `Bypass`.
BYPASSED = "_qrefit_bypassed"


def adapters_around(outer: Any) -> list[Any]:
    """The PEFT layers from `outer` inwards, past any other wrappers."""
    found = []
    while True:
        children = outer._modules
        if "base_layer" in children:
            found.append(outer)
            outer = children["base_layer"]
        elif "_checkpoint_wrapped_module" in children:
            outer = children["_checkpoint_wrapped_module"]
        elif "_orig_mod" in children:
            outer = children["_orig_mod"]
        else:
            return found


def check_adapter(layer: Any, name: str) -> None:
    """Refuses what is not a plain sum of the weight and a product."""
    plain = hasattr(layer, "lora_A") and not hasattr(layer, "lora_E") and not getattr(layer, "lora_variant", None)
    if not plain or any(getattr(layer, "lora_bias", {}).values()):
        raise QrefitError(
            f"The adapter on {name} is not plain LoRA, so QAT cannot merge it as a sync does. "
            "Use LoRA without DoRA or lora_bias, or add the layer to the recipe's `ignore`."
        )
    if any(getattr(dropout, "p", 0) for dropout in layer.lora_dropout.values()):
        warnings.warn(
            "QAT computes with the merged weight, so lora_dropout has no effect on quantized layers. Set it to 0.",
            stacklevel=2,
        )


def deltas_of(layers: list[Any], attribute: str) -> list[Delta]:
    """What a sync would add to a parameter now, in the order in which it would."""
    deltas = []
    for layer in layers[::-1]:
        if getattr(layer, "parameter_name", "weight") == attribute and not layer.disable_adapters and not layer.merged:
            deltas += [(layer, adapter) for adapter in layer.active_adapters if adapter in layer.lora_A]
    return deltas


def factors(deltas: list[Delta]) -> list[torch.Tensor]:
    return [side[adapter].weight for layer, adapter in deltas for side in (layer.lora_A, layer.lora_B)]


def _add(weight: torch.Tensor, delta: torch.Tensor, adapter_dtype: torch.dtype) -> torch.Tensor:
    if adapter_dtype.itemsize < delta.dtype.itemsize:
        delta = delta.to(adapter_dtype)
    return (weight + delta).to(weight.dtype).contiguous()


# Inductor would fuse the sum, or PEFT's widening cast, with the delta's last step. That skips a rounding, which moves
# weights across boundaries.
_add_op = torch.library.custom_op("qrefit::qat_merge", _add, mutates_args=())
_add_op.register_fake(lambda weight, delta, adapter_dtype: weight.new_empty(weight.shape))
_add_op.register_autograd(lambda ctx, gradient: (gradient, gradient, None))


def merge(weight: torch.Tensor, deltas: list[Delta]) -> torch.Tensor:
    """Bit for bit what PEFT's `merge` leaves in the parameter, with gradients."""
    add = _add_op if torch.compiler.is_compiling() else _add
    for layer, adapter in deltas:
        with torch.autocast(weight.device.type, enabled=False):
            weight = add(weight, layer.get_delta_weight(adapter), layer.lora_B[adapter].weight.dtype)
    return weight


class Bypass:
    """Has the `forward` for a PEFT layer. The module inside has the adapter in its weight already."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer: Any = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("adapter_names", None) is not None:
            raise QrefitError("Under QAT a batch has one merged weight. Use set_adapter() in place of adapter_names.")
        if self.layer.disable_adapters and self.layer.merged:
            self.layer.unmerge()
        return self.layer.base_layer(*args, **kwargs)
