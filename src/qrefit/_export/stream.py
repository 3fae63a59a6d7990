"""Exports a stream that comes with no configuration. Each tensor is judged by its name and shape when it arrives."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch

from qrefit import _kernels
from qrefit._dialects import Dialect, members
from qrefit._errors import QrefitError
from qrefit._formats import FORMATS
from qrefit._manifest import Entry, naming
from qrefit._manifest.choice import Chooser
from qrefit._manifest.entry import DEFAULT_INPUT_SCALE
from qrefit._manifest.inventory import MASTER_DTYPES, expert_sizes, refuse_quantized, split_stack
from qrefit._storage import values_of
from qrefit._weights import unwrap_name

Pair = tuple[str, torch.Tensor]
Scales = Mapping[str, torch.Tensor]

# Stacked experts are worked through in slices of about this size, so that no full-size copy is made.
_SLICE_BYTES = 64 << 20


class _Run(NamedTuple):
    entry: Entry
    first: int
    values: torch.Tensor  # [count, ...], in the entry's dtype.


def export_stream(
    pairs: Iterable[Pair], chooser: Chooser, dialect: Dialect, input_scales: Scales, masters: bool
) -> Iterator[Pair]:
    """Holds nothing back but the matrices that wait for others with which they share a global scale.

    Unless the tensors are `masters`, those that are not quantized keep their dtypes.
    """
    waiting: dict[tuple[str, int], list[_Run]] = {}
    for runs in _arrivals(pairs, chooser, masters):
        entry, first, values = runs[0]
        if runs[1:] or not (entry.group and entry.has_global):
            yield from _spelled(runs, dialect, input_scales)
            continue
        for index, matrix in enumerate(values.split(1), first):
            group = waiting.setdefault((entry.group, index), [])
            if len(group) + 1 < len(naming.fusion_of(entry.name)[1]):
                group.append(_Run(entry, index, matrix.clone()))  # The source may reuse its memory.
            else:
                yield from _spelled(
                    [*waiting.pop((entry.group, index)), _Run(entry, index, matrix)], dialect, input_scales
                )
    for group in waiting.values():
        yield from _spelled(group, dialect, input_scales)
    chooser.finish()


def _arrivals(pairs: Iterable[Pair], chooser: Chooser, masters: bool) -> Iterator[list[_Run]]:
    """The runs of members in each tensor. Those of a fused stack come together."""
    seen: set[tuple[str, int]] = set()
    sizes: dict[str, tuple[int, int]] = {}
    for given_name, tensor in pairs:
        name, tensor = unwrap_name(given_name), values_of(tensor, given_name).detach()
        refuse_quantized({name: (tensor.shape, tensor.dtype)})
        dtype = _compute_dtype(name, tensor)
        stacked = naming.stacked_members(name) if tensor.ndim == 3 and len(tensor) else ()
        if stacked and naming.judge(stacked[0], tensor.shape[1:])[0] == "expert":
            found, first = split_stack(stacked, tensor.shape, dtype), 0
            implied = expert_sizes(name, tensor.shape)
            if tensor.shape[1] % len(stacked) or sizes.setdefault(str(naming.experts_of(found[0])), implied) != implied:
                raise QrefitError(
                    f"{name} has shape {list(tensor.shape)}, so its layer's experts are not stacked as "
                    "[experts, outputs, inputs]. Pass the model, or its configuration as config=."
                )
            stacks = tensor.chunk(len(stacked), dim=1)
        else:
            template, first = naming.split_member(name)
            found, stacks = [naming.new_entry(template, tensor.shape, dtype)], (tensor.unsqueeze(0),)
        entries = [chooser.choose(entry, first) for entry in found]
        if not masters:
            entries = [entry if entry.format else replace(entry, dtype=tensor.dtype) for entry in entries]
        chooser.check_qat()
        for entry in entries:
            for index in range(first, first + entry.count):
                if (entry.name, index) in seen:
                    raise QrefitError(f"{entry.member_name(index)} comes twice in the weights. Pass each tensor once.")
                seen.add((entry.name, index))
        step = max(1, _SLICE_BYTES * entries[0].count // max(1, tensor.nbytes))
        for start in range(0, entries[0].count, step):
            slices = [stack[start : start + step] for stack in stacks]
            yield [_Run(e, first + start, values.to(e.dtype)) for e, values in zip(entries, slices, strict=True)]


def _compute_dtype(name: str, tensor: torch.Tensor) -> torch.dtype:
    """Float32 is taken for a master copy of BF16, except in a router's bias, which models tend to keep so."""
    if tensor.dtype in MASTER_DTYPES and not (tensor.ndim == 1 and naming.is_router(name)):
        return torch.bfloat16
    return tensor.dtype


def _spelled(runs: Sequence[_Run], dialect: Dialect, input_scales: Scales) -> Iterator[Pair]:
    """The checkpoint tensors of runs that share their global scales, if their format has any."""
    first_format = runs[0].entry.format
    amax = None
    if first_format and FORMATS[first_format].has_global:
        peaks = [_kernels.matrix_amax(run.values) for run in runs]
        for run, peak in zip(runs, peaks, strict=True):
            _check_finite(run, peak)
        amax = reduce(torch.maximum, (peak.to(peaks[0].device) for peak in peaks))
    for run in runs:
        stacks = dialect.spell(replace(run.entry, count=len(run.values)), _parts(run, amax, input_scales))
        for name, tensor in members(stacks, run.first):
            yield name, tensor.clone(memory_format=torch.contiguous_format)


def _parts(run: _Run, amax: torch.Tensor | None, input_scales: Scales) -> dict[str, torch.Tensor]:
    entry, values = run.entry, run.values
    if entry.format is None:
        _check_finite(run, values)
        return {"data": values}
    try:
        quantized = _kernels.quantize(values, FORMATS[entry.format], str(entry.rule), amax, entry.name)
    except QrefitError:
        _check_finite(run, values)  # It names the expert.
        raise
    parts = {"data": quantized.data, "scale": quantized.scale}
    if quantized.global_scale is not None:
        parts["global_scale"] = quantized.global_scale
        input_scale = float(input_scales.get(entry.name, DEFAULT_INPUT_SCALE))
        parts["input_scale"] = torch.full_like(quantized.global_scale, input_scale)
    return parts


def _check_finite(run: _Run, values: torch.Tensor) -> None:
    """`values` are the run's own, or one figure for each member."""
    if not values.is_floating_point() or values.itemsize == 1 or not values.numel():
        return
    if not torch.stack(values.aminmax()).isfinite().all():
        index = next(index for index, member in enumerate(run.values) if not member.isfinite().all())
        what = "NaN" if run.values[index].isnan().any() else "infinity"
        raise QrefitError(f"{run.entry.member_name(run.first + index)} holds {what}. Check the last optimizer step.")
