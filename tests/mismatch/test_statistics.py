import math

import numpy as np
import pytest
import torch

from qrefit._mismatch.samples import Sample
from qrefit._mismatch.statistics import compare, interval


def sample(logprobs, experts=None):
    routed = {layer: torch.tensor(rows) for layer, rows in (experts or {}).items()}
    return Sample([1], [0] * len(logprobs), torch.tensor(logprobs, dtype=torch.float64), routed)


def test_figures_of_a_case_worked_by_hand():
    rollout = [sample([-1.0, -1.0, -1.0]), sample([-2.0])]
    found = compare([sample([-1.0, -1 + math.log(2), -1 - math.log(4)]), sample([-2 + math.log(1.1)])], rollout)
    assert found.k3 == pytest.approx((1 - math.log(2) - 0.75 + math.log(4) + 0.1 - math.log(1.1)) / 4)
    assert (found.ratio_max, found.clipped, found.tokens, found.sequences) == (pytest.approx(4), 0.5, 4, 2)
    assert found.low < found.k3 < found.high and found.rerouted is None


def test_routing_compares_sets_of_experts_in_the_trainers_routed_layers():
    trainer = sample([-1.0, -1.0], {1: [[0, 1], [2, 3]], 2: [[0, 1], [0, 1]]})
    rollout = sample([-1.0, -1.0], {0: [[0, 0], [0, 0]], 1: [[1, 0], [2, 1]], 2: [[0, 1], [1, 0]]})
    found = compare([trainer] * 2, [rollout] * 2)
    assert (found.rerouted, found.rerouted_anywhere) == (0.25, 0.5)
    assert (found.k3, found.low, found.high) == (0, 0, 0)


def test_the_interval_covers_the_truth_when_tokens_of_a_sequence_are_correlated():
    generator, trials, covered, covered_by_tokens = np.random.default_rng(0), 400, 0, 0
    for _ in range(trials):
        # Each sequence has a level of its own. The mean of all is 1.
        tokens = generator.exponential(size=(64, 1)) * generator.chisquare(1, size=(64, 32))
        low, high = interval(tokens.sum(1), [32] * 64)
        covered += low <= 1 <= high
        low, high = interval(tokens.ravel(), [1] * tokens.size)
        covered_by_tokens += low <= 1 <= high
    assert 0.91 < covered / trials < 0.99
    assert covered_by_tokens / trials < 0.7
