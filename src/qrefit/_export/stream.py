"""Exports a stream that comes with no configuration. Each tensor is judged by its name and shape when it arrives."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from qrefit import _kernels
from qrefit._dialects import Dialect, members
from qrefit._errors import QrefitError
from qrefit._formats import FORMATS
from qrefit._manifest import Entry, naming
from qrefit._manifest.choice import Chooser
from qrefit._manifest.inventory import MASTER_DTYPES, expert_sizes, refuse_quantized, split_stack
from qrefit._plan.boxes import members_box
from qrefit._sender.encoder import Encoder, Work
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
    work, size = [], 0
    for entry, first, values in runs:
        if entry.format:
            _kernels.check_weight(values, FORMATS[entry.format], entry.name)
        # The slot is counted so that the first member gets the first magnitude.
        work.append(Work(entry, members_box(entry, first, len(values)), values, size, slot=-first))
        size += entry.nbytes(len(values))
    encoder = Encoder(len(runs[0].values), input_scales)
    buffer = runs[0].values.new_empty(size, dtype=torch.uint8)
    encoder.measure(each for each in work if each.entry.has_global)
    encoder.write(buffer, work)
    encoder.check()
    for (entry, first, values), each in zip(runs, work, strict=True):
        stacks = dialect.stored(replace(entry, count=len(values)), entry.views(buffer, each.offset, len(values)))
        for name, tensor in members(stacks, first):
            yield name, tensor.to(values.device, copy=True, memory_format=torch.contiguous_format)
