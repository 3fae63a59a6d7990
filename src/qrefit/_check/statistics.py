"""The two tests of a check. Each takes gaps: differences in log-probability, `[positions, likeliest tokens]`."""

import math

import torch

# How many times the stand-in's distance an engine's may be.
_MARGIN = 1.6
# The median sees a fault that every token meets, and the others one that fewer meet, as in a single expert.
_QUANTILES = (0.5, 0.75, 0.9)
# What chance is allowed, in standard errors. A near tie in a router sends a token to other experts, far from the rest.
_QUANTILE_ERRORS, _SHARE_ERRORS = 3.0, 4.5
# A model whose logits are all equal has no rounding to measure.
_FLOOR = torch.finfo(torch.float32).eps


def _distances(gaps: torch.Tensor) -> torch.Tensor:
    return gaps.square().mean(-1).sqrt()


def distance_and_bound(engine: torch.Tensor, stand_in: torch.Tensor) -> tuple[float, float]:
    """The quantile of the engine's distances that is furthest beyond the stand-in's, and its bound."""
    found, expected = _distances(engine), _distances(stand_in)
    pairs: list[tuple[float, float]] = []
    for quantile in _QUANTILES:
        held_to = quantile + _QUANTILE_ERRORS * math.sqrt(2 * quantile * (1 - quantile) / len(found))
        if held_to < 1 or not pairs:
            pairs.append(
                (float(found.quantile(quantile)), _MARGIN * float(expected.quantile(min(held_to, 1))) + _FLOOR)
            )
    return max(pairs, key=lambda pair: pair[0] / pair[1])


def share_nearer(to_rival: torch.Tensor, to_model: torch.Tensor, tokens: torch.Tensor) -> float:
    """The share of positions that are nearer to a rival than to the model."""
    return float((_distances(_centred(to_rival, tokens)) < _distances(_centred(to_model, tokens))).float().mean())


def allowed_share(stand_in: float, positions: int) -> float:
    """A right engine is nearer to a rival at half of the positions at most, or where its rounding takes it there."""
    return max(stand_in, 0.5) + _SHARE_ERRORS * 0.5 / math.sqrt(positions)


def _centred(gaps: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Without what a token's gaps have in common: an error that all positions share would be counted once for each."""
    _, index, counts = tokens.unique(return_inverse=True, return_counts=True)
    sums = gaps.new_zeros(len(counts)).index_add_(0, index.flatten(), gaps.flatten())
    return gaps - (sums / (counts + 1))[index]
