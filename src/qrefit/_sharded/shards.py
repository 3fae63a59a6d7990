"""Checks a rank's local tensors against the manifest, and says which boxes of which entries they are."""

import difflib
import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from qrefit._errors import QrefitError
from qrefit._manifest import Manifest
from qrefit._manifest.entry import Piece, Source
from qrefit._plan.boxes import Box, extent, within
from qrefit._sender.collector import _check_kind
from qrefit._sender.encoder import Sources
from qrefit._sharded.placement import Local
from qrefit._weights import unwrap_name


class Shard(NamedTuple):
    """A box of an entry that this rank holds: a stack with any strides, or a list of members."""

    entry: int
    box: Box
    sources: Sources

    def holds(self, box: Box) -> bool:
        return all(low <= start and stop <= high for (start, stop), (low, high) in zip(box, self.box, strict=True))

    def cut(self, box: Box) -> Sources:
        """A part of it, as the kernels take it."""
        where = within(box, self.box)
        if isinstance(self.sources, torch.Tensor):
            return self.sources[where]
        members = self.sources[where[0]]
        return members if box[1:] == self.box[1:] else [member[where[1:]].contiguous() for member in members]


def _source(manifest: Manifest, name: str, shape: torch.Size) -> Source | None:
    if found := manifest.in_memory.rearranged.get(unwrap_name(name)):
        pieces = (piece for stored in found[0].stored_shapes for piece in manifest.sources[stored].pieces)
        if all(manifest.entries[piece.entry].frozen for piece in pieces):
            return None
        raise QrefitError(
            f"transformers rearranges {name} on loading, and with a process group qrefit cannot undo that. Send "
            f"{next(iter(found[0].stored_shapes))} as the checkpoint holds it, or add it to the recipe's `frozen`."
        )
    source = manifest.source_of(name, shape) or manifest.source_of(unwrap_name(name), shape)
    if source is None and not (manifest.is_extra(name) or manifest.is_extra(unwrap_name(name))):
        close = difflib.get_close_matches(name, [entry.member_name(0) for entry in manifest.entries], 1, 0.85)
        hint = f"Did you mean {close[0]}?" if close else "Check that both sides hold the same model."
        raise QrefitError(f"{name} is not a tensor of this model. {hint}")
    if source is not None and shape != source.shape:
        raise QrefitError(
            f"{name} has shape {list(shape)}, but the model's is {list(source.shape)}. Send a shard as a DTensor, "
            "and a rank's own experts one by one, under their global indices."
        )
    return source


def _boxes(local: Local) -> Iterator[tuple[Box, torch.Tensor]]:
    if local.spans is None:
        yield tuple((0, size) for size in local.shape), local.tensor
    elif all(len(spans) == 1 for spans in local.spans):
        yield tuple(spans[0] for spans in local.spans), local.tensor
    else:
        places = [itertools.pairwise(itertools.accumulate(extent(spans), initial=0)) for spans in local.spans]
        for box, place in zip(itertools.product(*local.spans), itertools.product(*places), strict=True):
            yield box, local.tensor[tuple(slice(*span) for span in place)]


def _of_piece(piece: Piece, box: Box, tensor: torch.Tensor) -> tuple[Box, torch.Tensor]:
    """`Piece.cut`, for a box of the tensor."""
    if piece.transposed:
        box, tensor = (*box[:-2], box[-1], box[-2]), tensor.mT
    if piece.rows is not None:
        top, (start, stop) = box[-2][0], (bisect_left(piece.rows, edge) for edge in box[-2])
        own = piece.rows[start:stop] or range(top, top)
        box, tensor = (*box[:-2], (start, stop), box[-1]), tensor[..., own.start - top : own.stop - top : own.step, :]
    return box, tensor


def shards_of(manifest: Manifest, found: Iterable[tuple[str, Local]]) -> list[Shard]:
    """In the order of the entries. Neighbouring experts become one shard, so that a plan grows with layers only."""
    shards: list[Shard] = []
    singles: dict[tuple[int, Box, torch.dtype, torch.device], list[tuple[int, torch.Tensor]]] = {}
    for name, local in found:
        source = _source(manifest, name, local.shape)
        for piece in source.pieces if source else ():
            entry = manifest.entries[piece.entry]
            if entry.frozen:
                continue
            _check_kind(entry, piece.first, local.tensor)
            for box, tensor in (_of_piece(piece, *each) for each in _boxes(local)):
                if not tensor.numel():
                    continue
                if len(box) > len(entry.shape):
                    members = (piece.first + box[0][0], piece.first + box[0][1])
                    shards.append(Shard(piece.entry, (members, *box[1:]), tensor))
                elif entry.count > 1 and tensor.is_contiguous():
                    singles.setdefault((piece.entry, box, tensor.dtype, tensor.device), []).append(
                        (piece.first, tensor)
                    )
                else:
                    shards.append(Shard(piece.entry, ((piece.first, piece.first + 1), *box), tensor[None]))
    for (index, box, _, _), alike in singles.items():
        alike.sort(key=lambda pair: pair[0])
        for _, neighbours in itertools.groupby(enumerate(alike), key=lambda item: item[1][0] - item[0]):
            run = [pair for _, pair in neighbours]
            shards.append(Shard(index, ((run[0][0], run[-1][0] + 1), *box), [tensor for _, tensor in run]))
    return sorted(shards, key=lambda shard: (shard.entry, shard.box))
