"""The figures that say how far two sides' views of the same tokens are apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from qrefit._mismatch.k3 import k3
from qrefit._mismatch.samples import Sample

CLIP = 1.25  # PPO's usual range, 0.8 to 1.25.


@dataclass(frozen=True)
class Mismatch:
    """A token's *ratio* is the trainer's probability over the rollout's, or the inverse if that is larger."""

    k3: float
    low: float  # With `high`, the 95% confidence interval.
    high: float
    ratio_p99: float
    ratio_max: float
    clipped: float  # The share of tokens whose ratio is above `CLIP`.
    rerouted: float | None  # The share of tokens that a layer gives to another set of experts, averaged over layers.
    rerouted_anywhere: float | None  # The share to which that happens in any layer.
    sequences: int
    tokens: int


def compare(trainer: Sequence[Sample], rollout: Sequence[Sample]) -> Mismatch:
    """Both hold the same sequences, at least two, in the same order."""
    ours, theirs = (torch.cat([sample.logprobs for sample in side]).double() for side in (trainer, rollout))
    mean, d = k3(ours, theirs), ours - theirs
    counts = [len(sample.tokens) for sample in rollout]
    sums = [part.sum().item() for part in (torch.expm1(d) - d).split(counts)]
    ratios = d.abs().exp().numpy()
    moved = _rerouted(trainer, rollout)
    return Mismatch(
        mean,
        *interval(sums, counts),
        ratio_p99=float(np.quantile(ratios, 0.99)),
        ratio_max=float(ratios.max()),
        clipped=float((ratios > CLIP).mean()),
        rerouted=None if moved is None else moved.double().mean().item(),
        rerouted_anywhere=None if moved is None else moved.any(0).double().mean().item(),
        sequences=len(rollout),
        tokens=len(d),
    )


def interval(sums: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """A 95% interval for a mean over tokens, from each sequence's sum and length.

    Tokens of a sequence are correlated, so the standard error is that of whole sequences. The interval is symmetric in
    the logarithm: a few tokens carry much of k3, so the truth is more often far above an estimate than far below.
    """
    totals, lengths, n = np.asarray(sums, float), np.asarray(counts, float), len(sums)
    mean = float(totals.sum() / lengths.sum())
    if mean <= 0:
        return 0.0, 0.0
    error = math.sqrt(((totals - mean * lengths) ** 2).sum() * n / (n - 1)) / lengths.sum()
    student = 1.96 + 2.372 / (n - 1) + 2.823 / (n - 1) ** 2  # The start of the series for Student's t.
    factor = math.exp(student * error / mean)
    return mean / factor, mean * factor


def _rerouted(trainer: Sequence[Sample], rollout: Sequence[Sample]) -> torch.Tensor | None:
    """`[layers, tokens]`, or None unless both sides told their routing."""
    layers = list(trainer[0].experts)
    if not layers or not all(layer in sample.experts for sample in rollout for layer in layers):
        return None

    def sets(side: Sequence[Sample], layer: int) -> torch.Tensor:
        return torch.cat([sample.experts[layer] for sample in side]).sort().values

    return torch.stack([(sets(trainer, layer) != sets(rollout, layer)).any(-1) for layer in layers])
