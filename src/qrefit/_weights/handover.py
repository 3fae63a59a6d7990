"""Takes the activation scales out of a trainer's weights, and tells the trainer when an engine has them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from qrefit._errors import QrefitError
from qrefit._manifest.entry import DEFAULT_INPUT_SCALE
from qrefit._weights.derived import is_sharded
from qrefit._weights.scales import (
    MAX_EXPONENT,
    STATE_KEY,
    Exponents,
    Owner,
    ScaleState,
    is_state,
    owner_of,
    scale_of,
)

_NOTHING = -MAX_EXPONENT - 1


@dataclass
class Handover:
    """Stands for `weights` in `named_tensors`, which fills in the rest.

    With `renew`, as in a sync, the weights come with their proposed scales: the largest over the ranks of `groups`, or
    else over those that share the weights. Without it they come with the scales in use, and no rank waits for another.
    """

    weights: Any
    renew: bool = False
    groups: Sequence[Any] = ()
    last: "Handover | None" = None  # The link's last good sync.
    unmeasured: float = DEFAULT_INPUT_SCALE  # Stands for a scale that the weights do not have.
    state: ScaleState | None = None
    owner: Owner | None = None
    exponents: Exponents = field(default_factory=dict)
    scales: dict[str, torch.Tensor] = field(default_factory=dict)  # Those given stay until measured ones come.

    def take(self, state: ScaleState, owner: Owner | None, tensors: Iterable[object] = ()) -> None:
        self.state, self.owner, self.exponents = state, owner, state.in_use
        if self.renew:
            self.groups = self.groups or sharding_groups(tensors)
            proposed = largest_over_ranks(state.proposed, self.groups)
            self.exponents = {name: state.in_use[name] if new is None else new for name, new in proposed.items()}
        elif self.last is not None and self.last.state == state:
            # A state_dict from before that sync does not know that its proposals are in use now.
            self.exponents = self.last.exponents
        new = {name: each for name, each in self.exponents.items() if each is not None or name not in self.scales}
        values = torch.tensor(list(map(self.scale, new.values())), dtype=torch.float32, device="cpu")
        self.scales.update(zip(new, values.unbind(), strict=True))

    def scale(self, exponent: int | None) -> float:
        """What to send for an exponent."""
        return self.unmeasured if exponent is None else scale_of(exponent)

    def take_tensor(self, tensor: torch.Tensor, tensors: Iterable[object] = ()) -> None:
        self.take(ScaleState.from_tensor(tensor), owner_of(tensor), tensors)

    def sift(self, pairs: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """A stream without its scales, which are known before its first weight is."""
        for place, (name, tensor) in enumerate(pairs):
            if not is_state(name):
                yield name, tensor
            elif not place:
                self.take_tensor(tensor)
            else:
                raise QrefitError(
                    f"{STATE_KEY} comes after weights that need its activation scales. Put it first in the stream, "
                    "as state_dict() does, or pass a mapping or a list."
                )

    def commit(self) -> None:
        """Call once an engine serves what was sent."""
        if self.renew and self.owner is not None:
            self.owner.adopt(self.exponents)


def sharding_groups(tensors: Iterable[Any]) -> list[Any]:
    """The process groups that together span the ranks of the first DTensor, if there is one."""
    mesh = next((tensor.device_mesh for tensor in tensors if is_sharded(tensor)), None)
    return [] if mesh is None else mesh.get_all_groups()


def largest_over_ranks(exponents: Exponents, groups: Sequence[Any]) -> Exponents:
    """A collective call, unless there are no groups."""
    values = [_NOTHING if value is None else value for value in exponents.values()]
    for group in groups:
        on_host = "gloo" in dist.get_backend(group)
        shared = torch.tensor(values, device="cpu" if on_host else torch.accelerator.current_accelerator())
        dist.all_reduce(shared, dist.ReduceOp.MAX, group)
        values = shared.tolist()
    return {name: None if value == _NOTHING else value for name, value in zip(exponents, values, strict=True)}
