"""The contract suite, against the embedded engine."""

import pytest

from tests import contract, refit


@pytest.mark.parametrize("check", contract.CHECKS)
def test_the_contract(check):
    engine, cold = refit.engine(), [contract.hashes(refit.engine(seed)) for seed in (0, 1)]
    weights = [refit.weights(seed) for seed in (0, 1)]
    contract.CHECKS[check](contract.Subject(engine, weights, cold, lambda: engine.logprobs(refit.TOKENS)))
