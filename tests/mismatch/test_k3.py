import math

import pytest
import torch

from qrefit import QrefitError, k3


def test_the_difference_is_trainer_minus_rollout():
    assert k3([-1.0, -2.0], [-2.0, -2.0]) == pytest.approx((math.e - 2) / 2)


def test_it_estimates_the_divergence_from_the_rollout():
    rollout, trainer = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.4, 0.3, 0.3])
    tokens = torch.tensor([0] * 7 + [1] * 2 + [2])
    exact = (rollout * (rollout / trainer).log()).sum().item()
    assert k3(trainer.log()[tokens], rollout.log()[tokens]) == pytest.approx(exact, rel=1e-5)


def test_small_differences_do_not_cancel():
    rollout = torch.full((4,), -1.0)
    assert k3(rollout.clone().requires_grad_() + 2**-20, rollout) == pytest.approx(2**-41, rel=1e-5, abs=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
def test_masked_tokens_may_hold_anything(dtype):
    mask = torch.tensor([[1, 0, 0]], dtype=dtype)
    assert k3([[-1.0, math.nan, 0.0]], [[-2.0, 0.0, -math.inf]], mask) == pytest.approx(math.e - 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.0], [0.0]], [0.0, 0.0]), r"rollout_logprobs has shape \[2\]"),
        (([0.0], [0.0], [1, 1]), "mask has shape"),
        (([0.0], [0.0], [0.5]), "other than 0 and 1"),
        (([0.0], [0.0], [0]), "there are none"),
        (([math.nan], [0.0]), "NaN"),
        (([[0.0], [0.0, 0.0]], [0.0]), "trainer_logprobs is not a rectangular"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(QrefitError, match=message):
        k3(*arguments)
