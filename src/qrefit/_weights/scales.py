"""NVFP4 activation scales as they travel with a model's weights: one small tensor among the others.

The tensor holds the bytes of a JSON object, padded with spaces to a length that depends only on the names, since
distributed checkpoints load in place. Bytes also survive a trainer that casts every tensor to BF16.

    {"version": 1, "synced": true, "exponents": {"<Entry.name>": [in use, next]}}

A scale is two to the power of its exponent. `null` is a scale that was never measured, or no proposal for the next.
"""

import hashlib
import itertools
import json
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from qrefit._errors import QrefitError
from qrefit._manifest.entry import DEFAULT_INPUT_SCALE
from qrefit._storage import values_of
from qrefit._weights.derived import is_sharded

# With the underscore it sorts before the weights, and a stream needs it first.
STATE_KEY = "_qrefit_input_scales"
# The attributes of a transformers model that hold its `Owner`, and what QAT it has.
OWNER, QAT = "_qrefit_scales", "_qrefit_qat"
# Kernels multiply by a scale and by its reciprocal, so both stay far from the ends of float32.
MAX_EXPONENT = 100
MAX_STATE_BYTES = 64 << 20
# Sent in place of a scale that the trainer does not have, to engines that then keep their own. No real scale is zero.
KEEP = 0.0
_VERSION = 1
_NOTHING = -MAX_EXPONENT - 1

T = TypeVar("T")
Exponents = dict[str, int | None]


@dataclass(frozen=True)
class ScaleState:
    """The scales that a model computes with, and those that its next sync would send."""

    in_use: Exponents
    proposed: Exponents
    synced: bool

    def to_tensor(self) -> torch.Tensor:
        def text(synced: bool, exponents: Mapping[str, object]) -> bytes:
            fields = {"version": _VERSION, "synced": synced, "exponents": exponents}
            return json.dumps(fields, separators=(",", ":")).encode()

        longest = len(text(False, dict.fromkeys(self.in_use, (None, None))))
        content = text(self.synced, {name: (value, self.proposed[name]) for name, value in self.in_use.items()})
        return torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8).clone()

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "ScaleState":
        try:
            if tensor.numel() > MAX_STATE_BYTES:
                raise ValueError(f"it is larger than {MAX_STATE_BYTES >> 20} MiB")
            fields = json.loads(_content(tensor))
            if fields["version"] != _VERSION:
                raise QrefitError(
                    f"{STATE_KEY} has version {str(fields['version'])[:20]}, and this qrefit reads version {_VERSION}. "
                    "Update qrefit, or leave that tensor out and calibrate again."
                )
            pairs = fields["exponents"].items()
            in_use = {name: _exponent(value) for name, (value, _) in pairs}
            return cls(in_use, {name: _exponent(value) for name, (_, value) in pairs}, bool(fields["synced"]))
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise QrefitError(
                f"{STATE_KEY} holds no readable activation scales ({str(error)[:100]}). "
                "Pass it on unchanged, or leave it out and calibrate again."
            ) from error


class Owner(Protocol):
    """The live scales of a model."""

    def state(self) -> ScaleState: ...

    def adopt(self, exponents: Exponents) -> None:
        """Computes with these from now on, because an engine does."""


# A state_dict has no way back to its model, and a trainer may copy its tensors. So they are known by their content,
# and equal ones by their address. For each owner and content, this has when and where it was last saved.
_SAVED: weakref.WeakKeyDictionary[Any, dict[bytes, tuple[int, int]]] = weakref.WeakKeyDictionary()
_TIMES = itertools.count()


def remember_owner(tensor: torch.Tensor, owner: Owner) -> None:
    _SAVED.setdefault(owner, {})[hashlib.sha256(_content(tensor)).digest()] = next(_TIMES), tensor.data_ptr()


def owner_of(tensor: torch.Tensor) -> Owner | None:
    """The model in this process that put this state in a state_dict."""
    digest = hashlib.sha256(_content(tensor)).digest()
    found = {saved[digest]: owner for owner, saved in list(_SAVED.items()) if digest in saved}
    exact = [key for key in found if key[1] == tensor.data_ptr()]
    if len(found) > 1 and not exact:
        warnings.warn(
            f"Several models have saved this {STATE_KEY}, and the latest is taken for the one that is synced. "
            "Give the model itself to sync, or pass that tensor on without copying it.",
            stacklevel=2,
        )
    return found[max(exact or found)] if found else None


def is_state(name: str) -> bool:
    return name.endswith(STATE_KEY)


def scale_of(exponent: int | None) -> float:
    return DEFAULT_INPUT_SCALE if exponent is None else 2.0**exponent


def scale_for(scales: Mapping[str, T], name: str) -> T | None:
    """An entry's scale. A trainer that holds only the language model of a multimodal one has shorter names."""
    return scales.get(name, scales.get(name.replace(".language_model.", ".", 1)))


def _content(tensor: torch.Tensor) -> bytes:
    return values_of(tensor, STATE_KEY).detach().to("cpu", torch.uint8).numpy().tobytes()


def _exponent(value: object) -> int | None:
    if value is None or (type(value) is int and abs(value) <= MAX_EXPONENT):
        return value
    raise ValueError(f"{value!r} is no exponent")


@dataclass
class Handover:
    """Takes the scales out of a trainer's weights, and tells the trainer when an engine has them.

    It stands for `weights` in `named_tensors`, which fills in the rest.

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
