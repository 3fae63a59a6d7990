"""What transformers knows of a model: its modules, its checkpoint's names, and what it ties or keeps in float32.

The model is built on the meta device, so it holds nothing.
"""

import itertools
import json
import math
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from qrefit._errors import RecipeError
from qrefit._manifest import naming
from qrefit._manifest.conversions import CheckpointNames, Rearrangement
from qrefit._manifest.entry import EXPERT, Entry
from qrefit._manifest.inventory import (
    COMPUTED,
    InMemory,
    Inventory,
    Shapes,
    gather,
    is_plain_stack,
    kept_in_float32,
    split_stack,
)
from qrefit._manifest.uses import uses_of
from qrefit._manifest.wide import READ

# Several times those of the largest models.
MAX_MODULES = 500_000
MAX_ELEMENTS = 1 << 38
MAX_WIDTH = 1 << 21

# Whether a stack of experts in an unusual layout becomes entries of its own, by its name and theirs.
# Engines load one that is not quantized only as the checkpoint holds it.
Splits = Callable[[str, Sequence[str]], bool]


class UnknownArchitecture(RecipeError):
    """transformers cannot describe the model, though its checkpoint's headers may."""


def compute_dtype(config: Mapping[str, Any]) -> torch.dtype:
    """The dtype that the model computes in. Float32 in a configuration describes master weights."""
    for section in (config, config.get("text_config") or {}):
        if name := section.get("dtype") or section.get("torch_dtype"):
            return torch.float16 if str(name).removeprefix("torch.") in ("float16", "half") else torch.bfloat16
    return torch.bfloat16


def is_known_type(config: Mapping[str, Any]) -> bool:
    import transformers

    return str(config.get("model_type")) in transformers.CONFIG_MAPPING


def meta_model(config: Mapping[str, Any], model_class: Any = None) -> Any:
    """The model that a `config.json` describes, without weights. No code from the checkpoint runs."""
    import transformers

    kind = str(config.get("model_type"))
    if model_class is None and not is_known_type(config):
        # Engines, too, go by the class's name: Kimi-K2 is a DeepseekV3ForCausalLM under a type of its own.
        classes = (getattr(transformers, str(name), None) for name in config.get("architectures") or ())
        found = next(filter(None, (getattr(each, "config_class", None) for each in classes)), None)
        if found is None:
            raise UnknownArchitecture(f"transformers {transformers.__version__} does not know the model type {kind!r}.")
        kind = found.model_type
        config = {**config, "model_type": kind}
    with _blaming_the_config(kind):
        parsed = _parsed(config, model_class.config_class if model_class else transformers.CONFIG_MAPPING[kind])
        with torch.device("meta"), _counting_modules():
            return (model_class or _model_class(parsed))._from_config(
                parsed, dtype=compute_dtype(config), attn_implementation="eager"
            )


@contextmanager
def _blaming_the_config(kind: str) -> Iterator[None]:
    """transformers passes on whatever a field of the wrong kind makes Python raise."""
    try:
        yield
    except RecipeError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        if isinstance(error, KeyError):
            cause = f"it looks for {cause} in vain"
        raise RecipeError(f"transformers cannot build this {kind} model: {cause}. Check its config.json.") from error


@contextmanager
def _counting_modules() -> Iterator[None]:
    """Ends a build that some count in the configuration has made endless."""
    thread, numbers = threading.get_ident(), itertools.count()

    def count(parent: nn.Module, name: str, module: nn.Module) -> None:
        if threading.get_ident() == thread and next(numbers) > MAX_MODULES:
            raise RecipeError(f"The model has over {MAX_MODULES:,} modules. Check the counts in its config.json.")

    with nn.modules.module.register_module_module_registration_hook(count):
        yield


def text_setting(config: Mapping[str, Any], name: str, default: Any) -> Any:
    """A setting of the language model. If `config.json` leaves it out, transformers' default for the family holds."""
    import transformers

    if (kind := str(config.get("model_type"))) in transformers.CONFIG_MAPPING:
        return getattr(_parsed(config, transformers.CONFIG_MAPPING[kind]).get_text_config(), name, default)
    return (config.get("text_config") or config).get(name, default)


def _parsed(config: Mapping[str, Any], config_class: Any) -> Any:
    return config_class.from_dict(json.loads(json.dumps(_plain(config)), object_hook=_special_float))


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the settings that would make transformers fetch kernels or expect quantized modules."""
    plain = {}
    for key, value in config.items():
        if key != "quantization_config" and not key.startswith("_") and not key.endswith("_implementation"):
            nested = key.endswith("_config") and isinstance(value, Mapping)
            plain[key] = _plain(value) if nested else value
    return plain


def _special_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if list(value) == ["__float__"] else value


def _model_class(config: Any) -> Any:
    import transformers

    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and getattr(found, "config_class", None) is type(config):
            return found
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise UnknownArchitecture(f"transformers has no language model of the type {config.model_type!r}.")


def from_model(model: Any, stored: Collection[str], splits: Splits) -> Inventory:
    """The inventory of a model that `meta_model` built. The weights in `stored` are quantized already."""
    with _blaming_the_config(model.config.model_type):
        inventory = _inventory(model, stored, splits)
    for entry in inventory.entries:
        too_wide = entry.role != "other" and max(entry.shape) > MAX_WIDTH
        if too_wide or entry.count * math.prod(entry.shape) > MAX_ELEMENTS:
            raise RecipeError(
                f"{entry.member_name(0)} would have the shape {list(entry.shape)}, which is beyond any model's. "
                "Check the sizes in its config.json."
            )
    return inventory


def _inventory(model: Any, stored: Collection[str], splits: Splits) -> Inventory:
    checkpoint_names = CheckpointNames(model)
    state = model.state_dict()
    shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in state.items()}
    modules = dict(model.named_modules(remove_duplicate=False))
    decoder = set(model.get_decoder().modules())
    head, special = model.get_output_embeddings(), _special_layers(decoder)
    float32 = [*(model._keep_in_fp32_modules_strict or ())]
    if model.config.dtype == torch.float16:
        float32 += model._keep_in_fp32_modules or ()

    runs: list[tuple[Entry, int]] = []
    tied, origins, stacked, memory = {}, {}, [], InMemory()
    together: dict[str, dict[str, torch.Size]] = {}
    held = {name: checkpoint_names(name) for name in state}
    for name, how in held.items():
        if how.rearranged:
            together.setdefault(how.names[0], {})[name] = state[name].shape
    for name, tensor in state.items():
        names, module = held[name].names, modules[naming.module_of(name)]
        kept = tensor.is_floating_point() and any(re.search(key.replace("*", ".*"), name) for key in float32)
        dtype = torch.float32 if kept else tensor.dtype
        is_stack = _has_plain_experts(module) and is_plain_stack(name, shapes)
        is_foreign = held[name].rearranged or not (EXPERT in names[0] or naming.stacked_members(names[0]))
        if is_stack and is_foreign and _is_split(model, name, shapes, splits, memory):
            found = [(entry, 0) for entry in split_stack(memory.renames[name].split(), tensor.shape, dtype)]
        elif held[name].rearranged:
            if name in memory.rearranged:
                continue
            rearrangement = Rearrangement(model, together[names[0]])
            memory.rearranged.update({each: (rearrangement, each) for each in rearrangement.shapes})
            found = _rearranged(rearrangement, dtype, state)
        elif name in model.all_tied_weights_keys:
            memory.renames[name] = names[0]
            tied[names[0]] = tuple(tensor.shape)
            origins[names[0]] = checkpoint_names(model.all_tied_weights_keys[name]).names[0]
            continue
        elif EXPERT in names[0]:
            found = [(entry, 0) for entry in split_stack(names, tensor.shape, dtype)]
            memory.renames[name] = " ".join(names)
        elif is_stack and not is_foreign:
            found = [(entry, 0) for entry in split_stack(naming.stacked_members(names[0]), tensor.shape, dtype)]
            memory.renames[name] = names[0]
            stacked.append(names[0])
            # Where a stack is square, its shape would not tell which way it is stored.
            if held[name].either_way and all(each.shape[-1] != each.shape[-2] for each in module.parameters()):
                memory.either_way.add(names[0])
        elif (members := _transposed_members(module, name, names[0])) and splits(names[0], members):
            found = [(entry, 0) for entry in split_stack(members, tensor.mT.shape, dtype)]
            memory.renames.update(dict.fromkeys((name, names[0]), " ".join(members)))
            memory.transposed.add(" ".join(members))
        else:
            template, index = naming.split_member(names[0])
            found = [(_by_module(naming.new_entry(template, tensor.shape, dtype), module, head), index)]
            memory.renames[name] = names[0]
        for entry, index in found:
            if entry.role != "other" and module not in decoder:
                entry = replace(entry, role="other", reason=naming.TOWER)
            elif entry.role == "linear" and module in special and entry.name not in stored:
                entry = replace(entry, role="other", reason=special[module])
            runs.append((kept_in_float32(entry), index))
    return Inventory(gather(runs), tied, _extras(model), tuple(stacked), memory.with_short_names(), origins)


def _rearranged(rearrangement: Rearrangement, dtype: torch.dtype, state: Collection[str]) -> list[tuple[Entry, int]]:
    first = next(iter(rearrangement.shapes))
    refusal = f"transformers rearranges {first} on loading, and qrefit cannot undo that."
    try:
        shapes = rearrangement.stored_shapes
    except Exception as error:  # Some of its steps have no inverse, or need values.
        raise UnknownArchitecture(refusal) from error
    if any(name in state for name in shapes):  # A name would not tell which of the two arrangements a tensor has.
        raise UnknownArchitecture(refusal)
    members = ((*naming.split_member(name), shape) for name, shape in shapes.items())
    return [(naming.new_entry(template, shape, dtype), index) for template, index, shape in members]


def _is_split(model: Any, name: str, shapes: Shapes, splits: Splits, memory: InMemory) -> bool:
    """For a plain stack that the checkpoint lays out otherwise. A module's first decides for all of its stacks."""
    if name not in memory.renames:
        names = naming.stacked_names(naming.module_of(name))
        _restack(model, {each: torch.Size(shapes[each][0]) for each in names if each in shapes}, splits, memory)
    return name in memory.renames


def _restack(model: Any, stacks: Mapping[str, torch.Size], splits: Splits, memory: InMemory) -> None:
    """Tells `memory` of the entries in a module's plain stacks that the checkpoint lays out otherwise: all, or none."""
    found: list[tuple[str, str, str, range, torch.Size]] = []
    for name, shape in stacks.items():
        rearrangement, leaves = Rearrangement(model, {name: shape}), naming.stacked_members(name)
        if not (places := rearrangement.stacked_rows(len(leaves))):
            return
        for leaf, (stored, rows) in zip(leaves, places, strict=True):
            block = naming.module_of(stored.removesuffix(".weight")).removesuffix(".experts")
            member = f"{block}.experts.{leaf.rpartition('.experts.')[2]}"
            if not splits(stored, [member]):
                return
            found.append((name, member, stored, rows, rearrangement.stored_shapes[stored]))
    for name, member, stored, rows, shape in found:
        memory.renames[name] = f"{memory.renames.get(name, '')} {member}".lstrip()
        memory.restacked.setdefault(stored, (shape, {}))[1][member] = rows


def _transposed_members(module: Any, name: str, stored_name: str) -> tuple[str, ...]:
    """The entries in a stack of `[experts, inputs, outputs]`. Interleaved gate and up rows stay one matrix."""
    container, attribute = stored_name.partition(".experts.")[0], name.rpartition(".")[2]
    if not (getattr(module, "is_transposed", False) or runs_in_batches(module)):
        return ()
    container = naming.module_of(stored_name) if container == stored_name else container
    if attribute == "gate_up_proj" and not getattr(module, "is_concatenated", True):
        return (f"{container}.experts.{EXPERT}.gate_up_proj.weight",)
    return naming.stacked_members(f"{container}.experts.{attribute}")


def runs_in_batches(module: nn.Module) -> bool:
    """Llama 4's experts alone declare no layout. Each gets all tokens, already weighted."""
    return any(kind.__name__ == "Llama4TextExperts" for kind in type(module).__mro__)


def _special_layers(modules: Collection[nn.Module]) -> dict[nn.Module, str]:
    """The linear layers that are more than projections, each with the reason that it is not quantized."""
    special: dict[nn.Module, str] = {}
    for module in modules:
        uses = uses_of(module)
        special |= {getattr(module, name): READ for name in uses.read}
        special |= {getattr(module, name): naming.ROUTER for name in uses.routers}
    return special


def _has_plain_experts(module: nn.Module) -> bool:
    return not getattr(module, "is_transposed", False) and getattr(module, "is_concatenated", True)


def _by_module(entry: Entry, module: nn.Module, head: nn.Module | None) -> Entry:
    """Corrects what the name suggests by what the module is."""
    if module is head:
        return replace(entry, role="other", reason=naming.HEAD)
    if entry.role != "other" and not isinstance(module, nn.Linear):
        reason = naming.EMBEDDING if isinstance(module, nn.Embedding) else f"{type(module).__name__} is no Linear"
        return replace(entry, role="other", reason=reason, group=None)
    return entry


def _extras(model: Any) -> tuple[str, ...]:
    text = model.config.get_text_config()
    extras = [*COMPUTED, r"^(model\.)?mtp[._]", *sorted(model._keys_to_ignore_on_load_unexpected or ())]
    # DeepSeek and its relatives store their draft head as further decoder layers.
    for draft in range(getattr(text, "num_nextn_predict_layers", None) or 0):
        extras.append(rf"^model\.(language_model\.)?layers\.{text.num_hidden_layers + draft}\.")
    return tuple(extras)
