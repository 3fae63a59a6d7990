"""Constructs the blank model, and gives the two steps of its cold load: loading and post-processing."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qrefit._dialects import Dialect
from qrefit._dialects.dialect import Tensors
from qrefit._errors import QrefitError, RecipeError
from qrefit._manifest import EXPERT, Entry, Manifest
from qrefit._manifest.architecture import meta_model
from qrefit._manifest.conversions import Rearrangement
from qrefit._manifest.entry import Piece
from qrefit.engines._embedded.layers import Weight, compute_from, gather_from
from qrefit.engines._embedded.packed import Packed

Index = tuple[slice | int, ...]


@dataclass(frozen=True)
class EmbeddedDialect(Dialect):
    """Names each part as the manifest does. No published dialect can hold every pair of formats."""

    name = "embedded"

    def spell(self, entry: Entry, parts: Tensors) -> Tensors:
        return {_part_name(entry, part): stack for part, stack in parts.items()}


def _part_name(entry: Entry, part: str) -> str:
    return entry.name if part == "data" else f"{entry.name}_{part}"


def _weight_loader(parameter: torch.Tensor, tensor: torch.Tensor, index: Index) -> None:
    target = parameter.data[index]
    if (target.shape, target.dtype) != (tensor.shape, tensor.dtype):
        raise ValueError(f"it is {tensor.dtype} {list(tensor.shape)}, not {target.dtype} {list(target.shape)}")
    target.copy_(tensor)


class Loader:
    """The receiver's `Adapter`. When made, its model is blank, and in the checkpoint's layout."""

    def __init__(self, manifest: Manifest, device: torch.device) -> None:
        self.model: Any = meta_model(manifest.config or {}).eval()
        if self.model._supports_sdpa:
            self.model.set_attn_implementation("sdpa")  # What a trainer gets from `from_pretrained`.
        self._manifest, self._device = manifest, device
        self._routes: dict[str, tuple[nn.Module, str, Index]] = {}
        self._groups: dict[str, list[Entry]] = {}
        self._packed: dict[str, Packed] = {}
        for entry in manifest.entries:
            self._groups.setdefault(entry.group or entry.name, []).append(entry)

        stored = self.model.state_dict(keep_vars=True)
        self._compute_tables(stored)
        quantized: dict[nn.Module, dict[str, Weight]] = {}
        rearranged: dict[Rearrangement, None] = {}
        for name, meta in stored.items():
            (module, attribute), (pieces, rows) = self._holder(name), manifest.held_in(name)
            if pieces and manifest.entries[pieces[0].entry].format:
                quantized.setdefault(module, {})[attribute] = self._add_packed(name, meta, pieces)._replace(rows=rows)
            elif name in manifest.in_memory.rearranged:
                rearranged[manifest.in_memory.rearranged[name][0]] = None
            elif manifest.sources[name].pieces:
                self._add_plain(module, attribute, meta, pieces)
        for rearrangement in rearranged:
            self._add_rearranged(rearrangement)
        for name, origin in self.model.all_tied_weights_keys.items():
            setattr(*self._holder(name), getattr(*self._holder(origin)))
        for module, weights in quantized.items():
            compute_from(module, weights)

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in tensors:
            module, attribute, index = self._routes[name]
            parameter = getattr(module, attribute)
            try:
                parameter.weight_loader(parameter, tensor, index)
            except ValueError as error:
                raise QrefitError(f"The engine cannot load {name}: {error}.") from None

    def post_process(self, module: nn.Module) -> None:
        if isinstance(module, Packed):
            module.post_process()

    def _holder(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self.model.get_submodule(path), attribute

    def _compute_tables(self, stored: Tensors) -> None:
        """Fills the buffers that no checkpoint holds, such as the rotary table. The weights are still on meta."""
        tables = [name for name, _ in self.model.named_buffers(remove_duplicate=False) if name not in stored]
        for name in tables:
            setattr(*self._holder(name), torch.zeros_like(self.model.get_buffer(name), device="cpu"))
        self.model.initialize_weights()
        for name in tables:
            setattr(*self._holder(name), self.model.get_buffer(name).to(self._device))

    def _add_plain(self, module: nn.Module, attribute: str, meta: torch.Tensor, pieces: tuple[Piece, ...]) -> None:
        entries = self._manifest.entries
        if pieces[0].transposed:
            raise RecipeError(f"{entries[pieces[0].entry].member_name(0)} does not fit its format. Leave `moe` out.")
        blank: Any = torch.zeros(meta.shape, dtype=entries[pieces[0].entry].dtype, device=self._device)
        if isinstance(meta, nn.Parameter):
            blank = nn.Parameter(blank, requires_grad=False)
        blank.weight_loader = _weight_loader
        setattr(module, attribute, blank)
        for piece in pieces:
            entry = entries[piece.entry]
            rows: Index = () if piece.rows is None else (piece.row_slice,)
            for member in range(piece.count):
                index = (member, *rows) if meta.ndim > len(entry.shape) else rows
                self._routes[entry.member_name(piece.first + member)] = module, attribute, index

    def _add_rearranged(self, rearrangement: Rearrangement) -> None:
        """The engine holds the checkpoint's tensors. The model's are gathered from them at each use."""
        sizes = [shape.numel() for shape in rearrangement.shapes.values()]
        numbers = zip(rearrangement.shapes.items(), torch.arange(sum(sizes), device="cpu").split(sizes), strict=True)
        stored = rearrangement.undo({name: each.view(shape) for (name, shape), each in numbers})
        holder, order = nn.Module(), torch.cat([each.flatten() for each in stored.values()])
        for number, (name, each) in enumerate(stored.items()):
            pieces = self._manifest.sources[name].pieces
            if self._manifest.entries[pieces[0].entry].format or len(order) != sum(sizes):
                raise RecipeError(
                    f"transformers rearranges {name} on loading, and the embedded engine cannot follow that here. "
                    "Add it to the recipe's `ignore`."
                )
            self._add_plain(holder, f"stored_{number}", nn.Parameter(torch.empty(each.shape, device="meta")), pieces)
        first, attribute = self._holder(next(iter(rearrangement.shapes)))
        first.add_module(f"stored_{attribute}", holder)
        places = order.argsort().to(self._device).split(sizes)
        for (name, shape), place in zip(rearrangement.shapes.items(), places, strict=True):
            gather_from(*self._holder(name), holder, place.view(shape))

    def _add_packed(self, name: str, meta: torch.Tensor, pieces: tuple[Piece, ...]) -> Weight:
        entries = [self._manifest.entries[piece.entry] for piece in pieces]
        key = entries[0].group or entries[0].name
        group = self._groups[key]
        if len({(entry.format, entry.shape[1]) for entry in group}) > 1:
            # Cross-attention: the projections read different inputs, so only their names look fused.
            key, group = entries[0].name, entries
        start = group.index(entries[0])
        if group[start : start + len(entries)] != entries:
            raise RecipeError(f"The embedded engine cannot fuse {name}. Add it to the recipe's `ignore`.")
        if key not in self._packed:
            self._packed[key] = self._new_packed(name, group)
        members = slice(pieces[0].first, pieces[0].first + pieces[0].count)
        return Weight(self._packed[key], members, slice(start, start + len(entries)), meta.shape, pieces[0].transposed)

    def _new_packed(self, name: str, group: list[Entry]) -> Packed:
        packed = Packed(group, self._device)
        module, attribute = self._holder(name)
        if group[0].group and group[1:] and EXPERT not in group[0].name:
            parent = self._holder(name.rpartition(".")[0])[0]
            parent.add_module(f"packed_{group[0].group.rpartition('.')[2]}", packed)
        else:
            module.add_module("packed" if attribute == "weight" else f"packed_{attribute}", packed)
        for part, parameter in packed.named_parameters():
            vars(parameter)["weight_loader"] = _weight_loader
            for shard, entry in enumerate(group):
                for member in range(entry.count):
                    route = packed, part, (member, packed.place(part, shard))
                    self._routes[_part_name(entry, part).replace(EXPERT, str(member))] = route
        return packed
