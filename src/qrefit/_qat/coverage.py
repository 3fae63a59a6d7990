"""Finds the manifest's quantized entries in a live model, inside whatever wraps its modules."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import nn

from qrefit._errors import QrefitError, RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest import Manifest, naming
from qrefit._manifest.architecture import runs_in_batches
from qrefit._manifest.uses import uses_of
from qrefit._qat import adapters
from qrefit._qat.layers import QuantizedBatches, QuantizedExperts, QuantizedForward, Unfused
from qrefit._qat.scales import Site
from qrefit._qat.weights import Fusion, Weight
from qrefit._weights.names import WRAPPED


class Coverage(NamedTuple):
    """The modules that get another forward pass, and the inputs that have a static scale."""

    forwards: list[tuple[nn.Module, Any]]
    sites: list[Site]


def cover(model: nn.Module, manifest: Manifest, weight_only: Collection[str], *, merges: bool = True) -> Coverage:
    """Changes nothing in the model. `merges` says whether an adapter is added to its weight before that is rounded."""
    forwards: list[tuple[nn.Module, Any]] = []
    fusions: dict[tuple[str, str, int], Fusion] = {}
    inputs: dict[str, tuple[dict[str, None], list[Weight]]] = {}
    parents: dict[nn.Module, set[str]] = {}
    missing = {
        entry.member_name(member): None for entry in manifest.entries if entry.format for member in range(entry.count)
    }
    for path, parent, key, module in _modules(model, ""):
        weights = {}
        for attribute in module._parameters:
            name = f"{path}.{attribute}"
            pieces, rows = manifest.held_in(name)
            entries = [manifest.entries[piece.entry] for piece in pieces]
            if not any(entry.format for entry in entries):
                continue
            first, format = entries[0], str(entries[0].format)
            if any(entry.format != format for entry in entries) or (rows and rows[0] % FORMATS[format].block[0]):
                raise RecipeError(f"QAT cannot split {name} as engines do. Add it to the recipe's `ignore`.")
            rounds = None if format in weight_only else first.input_rule
            group = first.group or first.name
            fusion = fusions.setdefault((group, format, pieces[0].first), Fusion())
            weights[attribute] = weight = Weight(
                name, module, attribute, parent, key, format, str(first.rule), first.dtype, len(pieces), rounds, fusion
            )
            if not merges and any(hasattr(layer, "parameter_name") for layer in weight.wrappers()):
                raise QrefitError(
                    f"PEFT always merges the adapter on {name}. Leave out merge_lora=False, or that layer."
                )
            weight.merges, weight.transposed = merges, pieces[0].transposed
            fusion.weights.append(weight)
            for entry, piece in zip(entries, pieces, strict=True):
                for member in range(piece.first, piece.first + piece.count):
                    missing.pop(entry.member_name(member), None)
            if rounds and first.has_static_input:
                names, readers = inputs.setdefault(group, ({}, []))
                # An export without a configuration goes by the names in memory.
                local = naming.stacked_members(name) or [naming.split_member(name)[0]]
                names |= dict.fromkeys([*(entry.name for entry in entries), *local])
                readers.append(weight)
        if weights:
            forwards += _forwards(path, module, weights)
            parents.setdefault(parent, set()).add(key)
    forwards += [(parent, Unfused(parent)) for parent, keys in parents.items() if keys & uses_of(parent).fused]
    if missing:
        raise QrefitError(
            f"{next(iter(missing))} is no plain parameter of this model, so QAT cannot cover it. Enable QAT before "
            "FullyShardedDataParallel, remove parametrizations, take the layer out of PEFT's modules_to_save, or add "
            "it to the recipe's `ignore`."
        )
    sites = []
    for names, readers in inputs.values():
        sites.append(Site(list(names)))
        for weight in readers:
            weight.site = sites[-1]
    return Coverage(forwards, sites)


def _modules(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str, nn.Module]]:
    """Each module without its wrappers: its plain path, and the parent and key under which the wrappers hang."""
    for key, module in parent._modules.items():
        if module is None:
            continue
        while inner := [child for name, child in module._modules.items() if name in WRAPPED or name == "base_layer"]:
            assert inner[0] is not None
            module = inner[0]
        yield prefix + key, parent, key, module
        yield from _modules(module, f"{prefix}{key}.")


def _forwards(path: str, module: nn.Module, weights: dict[str, Weight]) -> Iterator[tuple[nn.Module, Any]]:
    up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    if list(weights) == ["weight"]:
        yield module, QuantizedForward(module, weights)
    elif runs_in_batches(module):
        yield module, QuantizedBatches(module, weights, up)
    elif hasattr(module, "has_gate") and set(weights) <= {up, "down_proj"}:
        yield module, QuantizedExperts(module, weights, up)
    else:
        raise RecipeError(
            f"QAT cannot run {path}, a {type(module).__name__}, with quantized {', '.join(weights)}. "
            "Add these layers to the recipe's `ignore`."
        )
    for layer in next(iter(weights.values())).wrappers():
        adapters.check_adapter(layer, path)
        if getattr(layer, "parameter_name", "weight") not in weights:
            raise RecipeError(
                f"{path} has an adapter on {layer.parameter_name}, which is not quantized, beside weights that are. "
                "Quantize all of the module's projections, or none."
            )
        yield layer, adapters.Bypass(layer)
