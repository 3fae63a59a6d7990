"""The k3 estimator of the divergence between the rollout's policy and the trainer's."""

from typing import Any

import torch

from qrefit._errors import QrefitError


def k3(trainer_logprobs: Any, rollout_logprobs: Any, mask: Any = None) -> float:
    """The mean of `exp(d) - 1 - d`, with `d = trainer - rollout`, over tokens that the rollout sampled.

    It estimates KL(rollout || trainer) and is never negative. The arguments are tensors, arrays or lists of one
    shape. `mask` is true or 1 for the tokens that count; the others may hold anything, NaN included.
    """
    trainer = _as_float64(trainer_logprobs, "trainer_logprobs")
    rollout = _as_float64(rollout_logprobs, "rollout_logprobs")
    counted = torch.ones_like(trainer) if mask is None else _as_float64(mask, "mask")
    for name, other in (("rollout_logprobs", rollout), ("mask", counted)):
        if other.shape != trainer.shape:
            raise QrefitError(
                f"{name} has shape {list(other.shape)} and trainer_logprobs has {list(trainer.shape)}. "
                "Give one value for each token, in the same layout."
            )
    if not ((counted == 0) | (counted == 1)).all():
        raise QrefitError("mask holds values other than 0 and 1. It selects tokens, and does not weight them.")
    d = (trainer - rollout)[counted == 1]
    if not d.numel():
        raise QrefitError("k3 is a mean over tokens, and there are none. Check the mask.")
    if not d.isfinite().all():
        raise QrefitError("A token that counts has a NaN or infinite log-probability. If it is padding, mask it.")
    # exp(d) - 1 would cancel to noise at the small differences that matter here.
    return (torch.expm1(d) - d).mean().item()


def _as_float64(values: Any, name: str) -> torch.Tensor:
    try:
        if isinstance(values, torch.Tensor):
            return values.detach().cpu().double()
        return torch.tensor(values, dtype=torch.float64)
    except (TypeError, ValueError) as error:
        raise QrefitError(
            f"{name} is not a rectangular array of numbers ({error}). Pad it, and pass a mask."
        ) from error
