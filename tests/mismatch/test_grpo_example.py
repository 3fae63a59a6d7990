import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


@pytest.mark.parametrize("answer, score", [(" 7\n", 1), (" 7 + 1", 1), (" 70", 0), (" 1 7", 0), (" seven", 0)])
def test_the_first_number_is_the_answer(answer, score):
    assert runpy.run_path(EXAMPLE)["reward"](answer, 7) == score


@pytest.mark.pretrained
@pytest.mark.sweep
def test_the_rollout_stays_near_the_trainer_across_a_sync():
    example = runpy.run_path(EXAMPLE)
    steps = list(example["train"](*example["RUNS"]["fp4-qat"], steps=2, seed=0))
    # Without QAT it is about 1.
    assert len(steps) == 2 and all(k3 < 0.1 for _, k3 in steps)
