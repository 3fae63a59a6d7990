"""Rounds a rank's shard of a projection to exactly its part of the exported, unsharded matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from qrefit import _kernels
from qrefit._errors import RecipeError
from qrefit._formats import FORMATS, Format
from qrefit._manifest.choice import summary
from qrefit._qat.megatron import internals, layouts
from qrefit._qat.megatron.matching import Match
from qrefit._qat.recompute import Recomputed


@dataclass(eq=False)
class _Part:
    """Rows that are rounded together, in the checkpoint's order. None stands for all, as they lie."""

    unit: str  # Matrices with the same unit share an NVFP4 global scale.
    rows: torch.Tensor | None

    def index(self, device: torch.device) -> Any:
        if self.rows is None:
            return slice(None)
        if self.rows.device != device:
            self.rows = self.rows.to(device)
        return self.rows


class Shard:
    """A projection's weights on this rank. All ranks of its group must use it at the same points."""

    def __init__(self, match: Match) -> None:
        self.linear = linear = match.linear
        quantized = [(entry, rows) for entry, rows in zip(match.entries, match.positions, strict=True) if entry.format]
        self.entries = [entry for entry, _ in quantized]
        first = self.entries[0]
        self.format: Format = FORMATS[str(first.format)]
        self.rule, self.input_rule, self.dtype = str(first.rule), str(first.input_rule), first.dtype
        self.units = list(dict.fromkeys(entry.group or entry.name for entry in self.entries))
        # Other modules' shards with which this one shares its global scale.
        self.mates: list[Shard] = []

        _, height, width = linear.local_shape()
        if layouts.splits_inputs(linear) and linear.ranks > 1 and width % self.format.block[1]:
            setting = "expert_tensor_parallel_size" if linear.block == "experts" else "tensor_model_parallel_size"
            raise RecipeError(
                f"Each of {linear.ranks} ranks has {width} inputs of {summary([first.name])}, which cuts through "
                f"{self.format.name}'s blocks of {self.format.block[1]}. Choose a {setting} that leaves each rank a "
                "multiple of that, or add the layer to the recipe's `ignore`."
            )
        self._start = 0 if layouts.splits_inputs(linear) or linear.ranks == 1 else linear.group.rank() * height
        # Whether a block has rows on several ranks. Then the shards are joined before they are rounded.
        self.joins = any(_is_cut(rows // height, self.format.block[0]) for _, rows in quantized)
        own = [rows[(rows >= self._start) & (rows < self._start + height)] - self._start for _, rows in quantized]
        is_rounded = torch.zeros(height, dtype=torch.bool, device="cpu").index_fill_(0, torch.cat(own), True)
        flags, lengths = is_rounded.unique_consecutive(return_counts=True)
        # Runs of rows, and whether the recipe quantizes them.
        self.runs: list[tuple[int, bool]] = list(zip(lengths.tolist(), flags.tolist(), strict=True))

        alike = len(self.runs) == 1 and (len(self.units) == 1 or not self.format.has_global)
        if alike and not self.joins and _lie_in_blocks(own, self.format.block[0]):
            self._parts = [_Part(self.units[0], None)]
        else:
            chosen = [rows for _, rows in quantized] if self.joins else own
            self._parts = [_Part(e.group or e.name, rows) for e, rows in zip(self.entries, chosen, strict=True)]

    def weights(self, accumulates: bool) -> dict[str, tuple[torch.Tensor, Recomputed]]:
        """The engine's weight for each parameter, and how to make it again. With `accumulates`, the caller's backward
        pass adds the gradient to `main_grad`."""
        masters, made = self.linear.masters(), {}
        amaxes: Sequence[torch.Tensor | None] = self._amax() if self.format.has_global else [None] * len(masters)
        for name, master, amax in zip(self.linear.attributes, masters, amaxes, strict=True):
            make = partial(self._rounded, master, amax)
            rounded = _StraightThrough.apply(master, make, accumulates)
            if accumulates:
                internals.lend_main_grad(master, rounded)
            made[name] = rounded, Recomputed(self.linear.path, make, [master])
        return made

    def _amax(self) -> list[torch.Tensor]:
        """For each parameter, `[units, count]` magnitudes. One collective serves all of a module's experts."""
        amax = self._own_amax()
        for mate in self.mates:
            internals.await_parameters(mate.linear.module)
            amax = torch.maximum(amax, mate._own_amax())
        if split := next((shard.linear for shard in (self, *self.mates) if shard.linear.ranks > 1), None):
            dist.all_reduce(amax, dist.ReduceOp.MAX, split.group)
        return list(amax.unbind())

    def _own_amax(self) -> torch.Tensor:
        found: list[torch.Tensor] = []
        for master in self.linear.masters():
            matrices = self.linear.matrices(master.detach()).contiguous()
            largest: dict[str, torch.Tensor] = {}
            for part in self._parts:
                own = _kernels.matrix_amax(matrices[:, part.index(master.device)], self.dtype)
                largest[part.unit] = torch.maximum(largest[part.unit], own) if part.unit in largest else own
            found += largest.values()
        return torch.stack(found).unflatten(0, (-1, len(self.units)))

    def _rounded(self, master: torch.Tensor, amax: torch.Tensor | None) -> torch.Tensor:
        linear = self.linear
        matrices = linear.matrices(master.detach()).contiguous()

        def rounded(values: torch.Tensor, part: _Part) -> torch.Tensor:
            largest = None if amax is None else amax[self.units.index(part.unit)]
            return _kernels.fake_quantize(values, self.format, self.rule, largest, self.dtype).to(master.dtype)

        if self._parts[0].rows is None:
            return linear.stored(rounded(matrices, self._parts[0]), master.shape).contiguous().detach()
        if self.joins:
            shards = [torch.empty_like(matrices) for _ in range(linear.ranks)]
            dist.all_gather(shards, matrices, linear.group)
            result = torch.cat(shards, 1)
        else:
            result = matrices.clone()
        for part in self._parts:
            index = part.index(master.device)
            result[:, index] = rounded(result[:, index], part)
        if self.joins:
            result = result.narrow(1, self._start, matrices.shape[1]).clone()
        return linear.stored(result, master.shape).contiguous().detach()


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, master: torch.Tensor, make: Any, accumulated: bool) -> torch.Tensor:
        # Where a kernel has taken the gradient, zeros in its place would cost two passes over the weight.
        ctx.set_materialize_grads(False)
        ctx.accumulated = master if accumulated else None
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        if ctx.accumulated is not None:
            gradient = internals.report_accumulated(ctx.accumulated)
        return gradient, None, None


def _is_cut(owners: torch.Tensor, block: int) -> bool:
    """Whether any block has rows with different owners."""
    return not torch.equal(owners, owners[::block].repeat_interleave(block)[: len(owners)])


def _lie_in_blocks(matrices: Sequence[torch.Tensor], block: int) -> bool:
    """Whether the blocks of these matrices' rows are the blocks of the shard as it lies, in some order."""
    count = sum(-(-len(rows) // block) for rows in matrices)
    return count == -(-sum(map(len, matrices)) // block) and not any(_is_cut(rows // block, block) for rows in matrices)
