"""QAT in verl's actor, from its `qat` block."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from qrefit._qat import enable_qat, megatron
from qrefit._qat.megatron.internals import chunks_of, unwrapped
from qrefit._qat.switch import suspended
from qrefit._weights import model_of
from qrefit._weights.scales import OWNER, STATE_KEY, Handover, is_state
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._config import recipe_of

Weights = Iterable[tuple[str, torch.Tensor]]

# verl's checkpoint engines pack tensors back to back, and view them in place.
_ALIGNMENT = 256


def with_qat(make_actor: Callable[..., Any], actor_rollout_ref: Any) -> Callable[..., Any]:
    """What builds the actor's training worker. The reference model and the critic stay in full precision."""
    recipe = recipe_of(actor_rollout_ref.rollout, actor_rollout_ref.actor)
    if recipe._qat is None:
        return make_actor

    def make(config: Any) -> Any:
        def prepare(model: Any) -> None:
            enable_qat(model, recipe, config=config.model_config.local_path if megatron.is_megatron(model) else None)

        actor = make_actor(config=_internals.without_stock_qat(config))
        _internals.extend_engine(actor.engine, prepare, with_agreed_scales)
        _internals.surround_reference(actor.engine, suspended)
        return actor

    return make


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
        return getattr(unwrapped(chunks_of(model)[0]), STATE_KEY)()
    owner = getattr(model_of(model), OWNER, None)
    if owner is None:
        return []
    handover = Handover(None, renew=True, groups=[dist.group.WORLD])
    handover.take(owner.state(), owner)
    handover.commit()
    return [(STATE_KEY, owner.state().to_tensor())]
