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
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from qrefit._errors import QrefitError
from qrefit._manifest.entry import DEFAULT_INPUT_SCALE
from qrefit._storage import values_of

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
