"""Refuses an engine whose loader does not turn the manifest's tensors into the manifest's model.

A refit is only as right as the cold load that it repeats. The guards know no model: they ask where each part of each
entry goes, and whether it is a tensor of the part's kind.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import torch

from qrefit._dialects import Dialect
from qrefit._errors import RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest import EXPERT, Entry, Manifest, naming
from qrefit._receiver.adapter import Adapter
from qrefit._receiver.blank import Blank
from qrefit._receiver.census import Path, dotted, fetch
from qrefit._receiver.reach import Reach, Sample, Slot, Survey, samples_of
from qrefit._receiver.scope import find_sites
from qrefit._receiver.site import Notices, Site

_QUANTIZE_IT = "Give that layer the engine's format in the recipe, or leave all such layers in full precision."


def _is_narrow(dtype: torch.dtype) -> bool:
    """Whether tensors of this dtype hold codes or block scales."""
    return dtype.itemsize == 1 and dtype != torch.bool


def _shown(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _named(sample: Sample) -> str:
    return sample.name.replace(EXPERT, "0")


def _ignore_it(name: str) -> str:
    module = naming.module_of(name).partition(f".{EXPERT}.")[0]
    return f"Add {module!r} and the layers like it to the recipe's `ignore`, or use another format."


def guard_layers(sites: Iterable[Site], manifest: Manifest, dialect: Dialect) -> list[str]:
    """Raises RecipeError for a fault that this rank can see. Returns the quantized entries that it has no share of."""
    elsewhere = []
    with torch.inference_mode(False), torch.no_grad():
        for site in sites:
            entries = [manifest.entries[index] for index in manifest.layers[site.name]]
            if not (any(entry.format for entry in entries) or _holds_codes(site)):
                continue
            with suppress(RecipeError):
                elsewhere += _guard_layer(site, entries, dialect, quick=True)
                continue
            # The fault may be the short cut's, as where each expert is a module of its own.
            elsewhere += _guard_layer(site, entries, dialect, quick=False)
    return elsewhere


def refuse_unplaced(names: Collection[str]) -> None:
    """`names` are the quantized entries that no rank has a share of."""
    if names:
        name = min(names, key=naming.natural_key)
        raise RecipeError(
            f"The engine's loader drops {name.replace(EXPERT, '0')} and its scales, so the engine would compute "
            f"without that layer. {_ignore_it(name)}"
        )


def explain_failed_load(adapter: Adapter, blank: Blank, manifest: Manifest, dialect: Dialect) -> None:
    """After a cold load that raised: raises RecipeError if a guard can name the cause."""
    guard_layers(find_sites(manifest.layers, adapter, blank, Notices()).values(), manifest, dialect)


def _holds_codes(site: Site) -> bool:
    live = (parameter.dtype for name in site.scope for parameter in site.blank.modules[name].parameters(False))
    return any(map(_is_narrow, set(live).union(*(site.blank.dtypes[name] for name in site.scope))))


def _guard_layer(site: Site, entries: Sequence[Entry], dialect: Dialect, *, quick: bool) -> list[str]:
    device = next(site.adapter.model.parameters()).device
    samples = samples_of(entries, dialect, device)
    survey = _survey(site, samples, quick)
    # Activation scales are not followed, since weight-only kernels drop them. A parameter for one must be filled.
    followed = [sample for sample in samples if sample.part != "input_scale"]
    traced = {sample.name: reach for sample in followed if (reach := survey.traced(sample))}
    unseen = list(dict.fromkeys(sample.entry for sample in followed if sample.name not in traced))
    others = {sample.name: sample for sample in samples_of(unseen, dialect, device, level=1)}
    reaches: dict[Entry, dict[str, Reach]] = {}
    for sample in followed:
        reach = traced.get(sample.name) or survey.varied(others[sample.name])
        reaches.setdefault(sample.entry, {})[sample.part] = reach

    elsewhere = []
    for entry, parts in reaches.items():
        if entry.format is None:
            _guard_wide(parts["data"], site)
        elif any(reach.targets for reach in parts.values()):
            _guard_quantized(entry, parts)
            _refuse_unfilled_scales(entry, parts["data"], survey.slots)
        else:
            elsewhere.append(entry.name)
    # Any other layer shares its scope, so parameters there may be another's to fill.
    if site.name.rpartition(".")[2].isdigit() and site.scope and site.scope[0].rpartition(".")[2].isdigit():
        dropped = [entry for entry, parts in reaches.items() if not entry.format and not parts["data"].targets]
        _refuse_misnamed(dropped, survey.slots)
        _refuse_unfilled_codes(survey.slots)
    return elsewhere


def _survey(site: Site, samples: Sequence[Sample], quick: bool) -> Survey:
    try:
        return Survey(site, samples, quick=quick)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        culprit = _first_rejected(site, samples)
        rejects = f"The engine's loader rejects {culprit.member_name(0) if culprit else site.name}"
        cause = f"({type(error).__name__}: {error})"
        if culprit and culprit.format:
            raise RecipeError(
                f"{rejects} in {culprit.format} {cause}, so it builds that layer in another format or shape than the "
                f"manifest's. {_ignore_it(culprit.name)}"
            ) from error
        raise RecipeError(
            f"{rejects} {cause}. Either the engine builds it otherwise than the manifest, or its loader cannot take "
            "one layer at a time, as a refit needs. Check the model's configuration, or use another engine."
        ) from error


def _first_rejected(site: Site, samples: Sequence[Sample]) -> Entry | None:
    for entry in dict.fromkeys(sample.entry for sample in samples):
        try:
            Survey(site, [sample for sample in samples if sample.entry is entry])
        except Exception:
            return entry
    return None


def _guard_wide(reach: Reach, site: Site) -> None:
    dtype = reach.sample.stack.dtype
    if _is_narrow(dtype) or not dtype.is_floating_point:
        return
    for path, loaded in reach.targets.items():
        live = getattr(fetch(site.blank.modules[path[0]], path), "dtype", loaded)
        for held, verb in ((loaded, "casts it into"), (live, "quantizes it itself, as")):
            if _is_narrow(held) or not held.is_floating_point:
                raise RecipeError(
                    f"{_named(reach.sample)} is {_shown(dtype)} in the manifest, but the engine {verb} "
                    f"{dotted(path)}, which is {_shown(held)}. {_QUANTIZE_IT}"
                )


def _guard_quantized(entry: Entry, parts: Mapping[str, Reach]) -> None:
    codes, scales = parts["data"], [reach for part, reach in parts.items() if part != "data"]
    remedy = _ignore_it(entry.name)
    # A tensor that the codes and all their scales decide holds the weight itself: the loader has dequantized it.
    dequantized = set(codes.targets).intersection(*(reach.targets for reach in scales))
    for path, dtype in codes.targets.items():
        if path not in dequantized and not _keeps_codes(codes.sample.stack.dtype, dtype):
            raise RecipeError(
                f"{_named(codes.sample)} is {entry.format} in the manifest, but the engine builds {dotted(path)} as "
                f"{_shown(dtype)}, and casts the codes into it without their scales. {remedy}"
            )
    for reach in parts.values():
        if not reach.targets:
            raise RecipeError(
                f"The engine's loader drops {_named(reach.sample)} and loads the rest of that {entry.format} layer, "
                f"so the engine would compute with wrong weights. {remedy}"
            )
    for reach in scales:
        sent = reach.sample.stack.dtype
        for path, dtype in reach.targets.items():
            if path not in codes.targets and not _keeps_scales(sent, dtype):
                raise RecipeError(
                    f"{_named(reach.sample)} holds {entry.format} scales as {_shown(sent)}, but the engine casts them "
                    f"into {dotted(path)}, which is {_shown(dtype)}: it builds the layer in another format. {remedy}"
                )
    _refuse_other_blocks(entry, codes, parts["scale"])


def _keeps_codes(sent: torch.dtype, held: torch.dtype) -> bool:
    """Packed codes are integers, which an engine may hold as words of any size."""
    return held == sent or not (sent.is_floating_point or held.is_floating_point)


def _keeps_scales(sent: torch.dtype, held: torch.dtype) -> bool:
    """An exponent byte means nothing as a number, and a narrower float would round the scale."""
    return held == sent or (sent.is_floating_point and held.is_floating_point and held.itemsize > sent.itemsize)


def _refuse_other_blocks(entry: Entry, codes: Reach, scale: Reach) -> None:
    """A loader cuts out its rank's share. With other blocks in mind, it cuts out the wrong scales without a word."""
    if not codes.copies or not scale.copies:
        return
    for axis, block in enumerate(FORMATS[str(entry.format)].block):
        taken = codes.taken(axis)
        needed = taken.nonzero() * (entry.shape[axis] // len(taken)) // block
        if not bool(scale.taken(axis)[needed].all()):
            raise RecipeError(
                f"The engine's loader leaves out scales in {_named(scale.sample)} whose codes it takes, so it does not "
                f"cut that layer into {entry.format}'s blocks. {_ignore_it(entry.name)}"
            )


def _refuse_unfilled_scales(entry: Entry, codes: Reach, slots: Mapping[Path, Slot]) -> None:
    """Beside the codes, a parameter that is loaded as they are. One that post-processing derives has no loader."""
    for target in codes.targets.keys() & slots.keys():
        for (module, key), slot in slots.items():
            awaited = module == target[0] and "scale" in key and slot.has_loader == slots[target].has_loader
            if awaited and not slot.filled and (entry.activations or "input" not in key):
                raise RecipeError(
                    f"The engine's layer has the scale {dotted((module, key))}, which {entry.format} does not fill: "
                    f"it is built in another format than the manifest's. {_ignore_it(entry.name)}"
                )


def _refuse_misnamed(dropped: Sequence[Entry], slots: Mapping[Path, Slot]) -> None:
    """An engine may have no need of a tensor. If one of that shape then stays empty, it knows it by another name."""
    for entry in dropped:
        for path, slot in slots.items():
            if entry.shape and slot.shape == entry.shape and not slot.filled:
                raise RecipeError(
                    f"The engine's loader drops {entry.member_name(0)}, and nothing fills its {dotted(path)}: it "
                    "expects other names than transformers gives this model's tensors. Use another engine."
                )


def _refuse_unfilled_codes(slots: Mapping[Path, Slot]) -> None:
    for path, slot in slots.items():
        if _is_narrow(slot.dtype) and not slot.filled and "scale" not in path[1]:
            raise RecipeError(
                f"The engine builds {dotted(path)} as {_shown(slot.dtype)}, and nothing in the manifest fills it: its "
                "loader expects that layer under other names. Add the layer to the recipe's `ignore`, or use another "
                "format."
            )
