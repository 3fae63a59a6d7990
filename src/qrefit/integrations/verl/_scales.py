"""NVFP4's activation scales in verl's gathered stream."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from qrefit._qat import megatron
from qrefit._qat.megatron.internals import chunks_of, unwrapped
from qrefit._weights import model_of
from qrefit._weights.scales import OWNER, STATE_KEY, Handover, is_state

Weights = Iterable[tuple[str, torch.Tensor]]

# verl's checkpoint engines pack tensors back to back, and view them in place.
_ALIGNMENT = 256


def with_agreed_scales(model: Any, weights: Weights) -> Weights:
    """The stream, led by NVFP4 activation scales that cover what every rank saw, and that every rank now uses.

    A link would settle them, but only the servers' leaders have one, and they may be other processes than these.
    """
    if not (lead := _renewed_scales(model)):
        return weights
    state = lead[0][1]
    # At least one space, or a link would know the tensor as this model's own, and settle the scales again.
    state = torch.nn.functional.pad(state, (0, _ALIGNMENT - len(state) % _ALIGNMENT), value=ord(" "))
    state = state.cuda() if torch.cuda.is_initialized() else state
    return itertools.chain([(STATE_KEY, state)], (pair for pair in weights if not is_state(pair[0])))


def _renewed_scales(model: Any) -> list[tuple[str, torch.Tensor]]:
    if megatron.is_megatron(model):
        return getattr(unwrapped(chunks_of(model)[0]), STATE_KEY, list)()
    owner = getattr(model_of(model), OWNER, None)
    if owner is None:
        return []
    handover = Handover(None, renew=True, groups=[dist.group.WORLD])
    handover.take(owner.state(), owner)
    handover.commit()
    return [(STATE_KEY, owner.state().to_tensor())]
