"""One row of a manifest, and how a trainer's tensor maps onto rows."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from qrefit._formats import FORMATS
from qrefit._formats.nvfp4 import PER_TOKEN

ALIGNMENT = 256
EXPERT = "{}"
DRAFT = "draft"  # The layer of all the entries of a draft model.
# NVFP4's static activation scale (a multiplier, amax / (448 * 6)) until QAT or calibration supplies one.
DEFAULT_INPUT_SCALE = 1.0

Role = Literal["linear", "expert", "other"]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Part(NamedTuple):
    """One of the arrays that a member is stored as: `data`, `scale`, `global_scale` or `input_scale`."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Entry:
    """A checkpoint tensor, or one projection of all the routed experts of a layer.

    Experts are the *members* of one entry, so that work grows with layers and not with experts. Any run of members is
    stored part by part, each part stacked and aligned.
    """

    name: str  # In the checkpoint. For routed experts, EXPERT stands where the index goes.
    shape: tuple[int, ...]  # Of one member.
    dtype: torch.dtype  # What the model computes with. A master weight is rounded to it first.
    count: int = 1
    role: Role = "other"
    layer: str = ""  # What is rebuilt together: a numbered block such as `model.layers.3`, else the tensor's module.
    group: str | None = None  # Shared by matrices that engines fuse. Member i goes with member i.
    format: str | None = None
    rule: str | None = None  # The scale rule, resolved.
    frozen: bool = False
    reason: str = ""  # Why it has this format, or none.
    activations: bool = True  # False where the recipe asks for weight-only kernels, so that no input scale is stored.
    # The activations' scale rule, or None if they are left alone. It changes no stored byte, so it is in no digest.
    input_rule: str | None = None

    @property
    def is_draft(self) -> bool:
        return self.layer == DRAFT

    @property
    def if_missing(self) -> str:
        """What to tell a trainer that has not sent it."""
        return "Send all of the draft, or none." if self.is_draft else "Send it, or add it to the recipe's `frozen`."

    def member_name(self, index: int) -> str:
        return self.name.replace(EXPERT, str(index))

    @cached_property
    def has_global(self) -> bool:
        """Whether it has a global scale, which its group shares, and a static input scale."""
        return self.format is not None and FORMATS[self.format].has_global

    @property
    def has_static_input(self) -> bool:
        """Whether its input is rounded with a scale that has to be measured beforehand."""
        return self.has_global and self.input_rule not in (None, PER_TOKEN)

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        if self.format is None:
            arrays = [("data", self.dtype, self.shape)]
        else:
            format = FORMATS[self.format]
            arrays = [
                ("data", format.data_dtype, format.data_shape(*self.shape)),
                ("scale", format.scale_dtype, format.scale_shape(*self.shape)),
            ]
            if self.has_global:
                arrays += [("global_scale", torch.float32, ()), ("input_scale", torch.float32, ())]
        return tuple(Part(name, dtype, shape, math.prod(shape) * dtype.itemsize) for name, dtype, shape in arrays)

    @cached_property
    def _edges(self) -> dict[int, tuple[int, ...]]:
        return {}

    def edges(self, count: int) -> tuple[int, ...]:
        """Where each part of a run of `count` members begins, and where the last ends. Each sync asks often."""
        if count not in self._edges:
            self._edges[count] = (0, *itertools.accumulate(aligned(part.nbytes * count) for part in self.parts))
        return self._edges[count]

    def nbytes(self, count: int | None = None) -> int:
        """The room that a run of `count` members takes; all of them by default."""
        return self.edges(self.count if count is None else count)[-1]

    def offsets(self, start: int, count: int) -> dict[str, int]:
        """Where each part begins, for a run of `count` members stored at byte `start`."""
        return {part.name: start + edge for part, edge in zip(self.parts, self.edges(count), strict=False)}

    def views(self, buffer: torch.Tensor, start: int, count: int) -> dict[str, torch.Tensor]:
        """Each part of such a run, as a `[count, ...]` view of a flat uint8 buffer."""
        return {
            part.name: buffer.narrow(0, start + edge, part.nbytes * count).view(part.dtype).view(count, *part.shape)
            for part, edge in zip(self.parts, self.edges(count), strict=False)
        }


class Piece(NamedTuple):
    """Members `first` to `first + count` of an entry, as a trainer's tensor holds them."""

    entry: int
    first: int = 0
    count: int = 1  # type: ignore[assignment]  # It hides tuple.count.
    rows: range | None = None  # The rows of a fused matrix that are this entry's.
    transposed: bool = False  # The tensor holds inputs first. `rows` are then its last dimension.

    @property
    def row_slice(self) -> slice:
        """`rows`, as an index that gives a view."""
        return slice(None) if self.rows is None else slice(self.rows.start, self.rows.stop, self.rows.step)

    def cut(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of `tensor` with the entry's shape, behind the experts' dimension if it has one."""
        tensor = tensor.mT if self.transposed else tensor
        return tensor if self.rows is None else tensor[..., self.row_slice, :]


class Source(NamedTuple):
    """A name that a trainer may use. A tied copy, such as `lm_head.weight`, has no pieces."""

    shape: torch.Size
    pieces: tuple[Piece, ...]

    def transposed(self) -> "Source":
        """The same stack of experts, held the other way."""
        count, rows, cols = self.shape
        pieces = tuple(piece._replace(transposed=not piece.transposed) for piece in self.pieces)
        return Source(torch.Size((count, cols, rows)), pieces)
