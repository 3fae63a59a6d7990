"""The dtypes in which a checkpoint stores what is not quantized."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from qrefit._manifest import Manifest
from qrefit._manifest.inventory import MASTER_DTYPES, Shapes
from qrefit._weights import Checkpoint, unwrap_name
from qrefit._weights.tensors import walk


def shapes_of(weights: Any) -> Shapes:
    """The source's tensors, as far as they are known without reading it. A stream's are not."""
    if isinstance(weights, Checkpoint):
        return weights.shapes
    pairs: Any = ()
    if isinstance(weights, nn.Module):
        pairs = walk(weights, "", [])
    elif isinstance(weights, dict | list | tuple):
        pairs = weights.items() if isinstance(weights, dict) else weights
    # Whatever else is among them gets its error where the weights are read.
    pairs = [pair for pair in pairs if isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)]
    return {name: ((each.numel(),), each.dtype) for name, each in pairs if isinstance(each, torch.Tensor)}


def holds_masters(shapes: Shapes) -> bool:
    """Among 16-bit weights a float32 tensor was kept so on purpose. Among float32 weights it is a master copy."""
    sizes: Counter[torch.dtype] = Counter()
    for shape, dtype in shapes.values():
        sizes[dtype] += math.prod(shape)
    return not sizes or sizes.most_common(1)[0][0] in MASTER_DTYPES


def with_stored_dtypes(manifest: Manifest, shapes: Shapes) -> Manifest:
    """The manifest under which every tensor that is not quantized keeps its values, unless they are masters."""
    if holds_masters(shapes):
        return manifest
    stored: dict[int, set[torch.dtype]] = {}
    for name, (_, dtype) in shapes.items():
        source = manifest.sources.get(name) or manifest.sources.get(unwrap_name(name))
        if source is not None and dtype.is_floating_point and dtype.itemsize > 1:
            for piece in source.pieces:
                stored.setdefault(piece.entry, set()).add(dtype)
    entries = list(manifest.entries)
    for index, dtypes in stored.items():
        entry = entries[index]
        if entry.format is None and entry.dtype.is_floating_point:
            dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
            if torch.promote_types(dtype, entry.dtype) != entry.dtype:
                entries[index] = replace(entry, dtype=dtype)
    return replace(manifest, entries=tuple(entries))
