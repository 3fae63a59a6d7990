"""A LoRA adapter by itself, for an engine that adds it to the quantized weights as it runs."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from qrefit._errors import QrefitError
from qrefit._folders import read_json
from qrefit._manifest import Entry, Manifest, naming
from qrefit._storage import values_of
from qrefit._weights.derived import whole
from qrefit._weights.names import unwrap_name
from qrefit._weights.tensors import kind_of

Pairs = Iterable[tuple[str, torch.Tensor]]
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.[^.]+)?\.weight")
_PLAIN = (
    "An engine serves plain LoRA on linear layers, with one rank and one alpha. Merge this one, and sync the model."
)


class Lora(NamedTuple):
    """An adapter as PEFT saves one, under the checkpoint's names. Its tensors are on the CPU."""

    config: dict[str, Any]
    tensors: dict[str, torch.Tensor]


def live_layers(model: Any) -> dict[str, Any]:
    """The PEFT layers that add something to their weight's product as the model runs, by name."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    layers = {name: layer for name, layer in modules if kind_of(layer.__class__) == "adapter"}
    return {name: layer for name, layer in layers.items() if not layer.disable_adapters and not layer.merged}


def _of_module(model: nn.Module) -> tuple[Pairs, float]:
    pairs, alphas = [], set()
    module: Any
    for name, module in model.named_modules():
        if kind_of(module.__class__) in ("saved", "tokens"):
            raise QrefitError(f"{name} is trained in full. {_PLAIN}")
    for name, layer in live_layers(model).items():
        active = [each for each in layer.active_adapters if each in getattr(layer, "r", ())]
        is_plain = isinstance(layer.base_layer, nn.Linear) and not getattr(layer, "lora_variant", None)
        if not hasattr(layer, "lora_A") or active[1:] or (active and (not is_plain or layer.lora_bias[active[0]])):
            raise QrefitError(f"{name} has several adapters, or another kind. {_PLAIN}")
        for each in active:
            alphas.add(layer.scaling[each] * layer.r[each])
            pairs += [(f"{name}.lora_{side}.weight", getattr(layer, f"lora_{side}")[each].weight) for side in "AB"]
    if len(alphas) > 1:
        raise QrefitError(f"The adapter's layers have the alphas {sorted(alphas)}. {_PLAIN}")
    return pairs, max(alphas, default=0)


def alpha_of(config: Mapping[str, Any], holder: object) -> float:
    """The alpha under which plain LoRA scales as an adapter with these settings of PEFT's does."""
    kind = str(config.get("peft_type")).lower().removeprefix("pefttype.")
    if kind != "lora" or config.get("alpha_pattern") or config.get("use_dora"):
        raise QrefitError(f"{holder} holds another kind of adapter, or several alphas. {_PLAIN}")
    return float(config["lora_alpha"]) * (math.sqrt(config["r"]) if config.get("use_rslora") else 1)


def _of_folder(folder: Path) -> tuple[Pairs, float]:
    config = read_json(folder / "adapter_config.json")
    try:
        alpha = alpha_of(config, folder)
        return load_file(folder / "adapter_model.safetensors").items(), alpha
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise QrefitError(f"Cannot read the adapter in {folder} ({error!r}). Save it with PEFT again.") from None


def _factors(pairs: Pairs, manifest: Manifest) -> Iterator[tuple[Entry, int, str, torch.Tensor]]:
    """Each tensor's entry and member, and whether it is A or B."""
    for name, tensor in pairs:
        factor = _FACTOR.fullmatch(name) if isinstance(name, str) and isinstance(tensor, torch.Tensor) else None
        if factor is None:
            raise QrefitError(f"{str(name)[:200]} is no lora_A or lora_B weight. {_PLAIN}")
        source = manifest.sources.get(f"{unwrap_name(factor[1])}.weight")
        if source is None or len(source.pieces) != 1 or len(source.shape) != 2:
            raise QrefitError(f"{factor[1]} is no linear layer of the engine's model. Check the adapter's base model.")
        entry = manifest.entries[source.pieces[0].entry]
        if entry.role == "other" or entry.is_draft:
            raise QrefitError(f"{factor[1]} is no projection of the language model. Leave it out of target_modules.")
        values = values_of(whole(tensor, name), name).detach().to("cpu", entry.dtype, copy=True).contiguous()
        if not values.isfinite().all():
            raise QrefitError(f"{name} holds NaN or infinity.")
        yield entry, source.pieces[0].first, factor[2], values


def read_lora(weights: Any, manifest: Manifest, alpha: float | None) -> Lora:
    """`weights` is a PEFT model, a folder that PEFT saved, or tensors under PEFT's names. Only those need `alpha`."""
    if isinstance(weights, nn.Module | str | os.PathLike) != (alpha is None):
        raise QrefitError("Give `alpha` with an adapter's tensors, and not with a PEFT model or a folder.")
    if isinstance(weights, nn.Module):
        pairs, alpha = _of_module(weights)
    elif isinstance(weights, str | os.PathLike):
        pairs, alpha = _of_folder(Path(weights).expanduser())
    elif isinstance(weights, Iterable):
        pairs = weights.items() if isinstance(weights, Mapping) else weights
    else:
        raise QrefitError(f"An adapter is a PEFT model, its folder or its tensors, not a {type(weights).__name__}.")
    found = {(entry, member, side): tensor for entry, member, side, tensor in _factors(pairs, manifest)}
    if not found:
        raise QrefitError("These weights hold no LoRA adapter that is active and unmerged.")
    if type(alpha) not in (int, float) or not 0 < alpha < math.inf:  # type: ignore[operator]
        raise QrefitError(f"alpha is {alpha!r}. Give the adapter's lora_alpha, a number above 0.")
    rank = next((len(tensor) for (_, _, side), tensor in found.items() if side == "A" and tensor.ndim), 0)
    groups: dict[str, list[Entry]] = {}
    for entry in manifest.own:
        groups.setdefault(entry.group or entry.name, []).append(entry)
    tensors, leaves = {}, set()
    # Engines fuse an adapter's matrices as they do the weights. Those that it leaves out must be there, as zeros.
    for group, member in dict.fromkeys((entry.group or entry.name, member) for entry, member, _ in found):
        for entry in groups[group]:
            module, (rows, cols) = naming.module_of(entry.member_name(member)), entry.shape
            leaves.add(module.rpartition(".")[2])
            is_adapted = (entry, member, "A") in found or (entry, member, "B") in found
            for side, shape in (("A", (rank, cols)), ("B", (rows, rank))):
                tensor = found.get((entry, member, side)) if is_adapted else torch.zeros(shape, dtype=entry.dtype)
                if tensor is None or tensor.shape != shape:
                    has = "none" if tensor is None else list(tensor.shape)
                    raise QrefitError(f"{module} needs a lora_{side} of {list(shape)}, and has {has}. {_PLAIN}")
                tensors[f"base_model.model.{module}.lora_{side}.weight"] = tensor
    return Lora({"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": sorted(leaves)}, tensors)
