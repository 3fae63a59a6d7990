"""The shares that `qrefit plan` estimates are those that two ranks of a real SGLang model learn."""

import concurrent.futures
import faulthandler

import pytest

from qrefit import Recipe
from qrefit._cli.plan import sglang_shares
from tests.sglang import in_process, test_shares, tiny_models
from tests.sglang.test_layouts import HOPPER, Case, engine_arguments

pytestmark = test_shares.pytestmark


def _differences(arguments, capability, rank, store):
    faulthandler.dump_traceback_later(60, exit=True)  # If the other rank has failed, this one waits for it.
    receiver = test_shares._receiver(arguments, capability, rank, store)
    receiver.learn()
    learned, estimate = receiver.share(), sglang_shares(receiver.manifest, 2, arguments["ep_size"])[rank]
    needs = ((entry.name, learned.get(i), estimate.get(i)) for i, entry in enumerate(receiver.manifest.entries))
    return [(name, real, estimated) for name, real, estimated in needs if real != estimated]


@pytest.mark.parametrize(
    ("family", "recipe", "ep_size", "capability"),
    [
        ("deepseek_v3", Recipe(moe="mxfp4"), 2, None),
        pytest.param("qwen3_moe", Recipe("fp8", "fp8"), 1, HOPPER, marks=pytest.mark.sweep),
        pytest.param("qwen3_moe", Recipe(moe="mxfp4"), 2, None, marks=pytest.mark.sweep),
    ],
)
def test_the_estimate_is_what_the_ranks_learn(tmp_path, family, recipe, ep_size, capability):
    tiny_models.build(test_shares.FAMILIES[family], 0).save_pretrained(tmp_path / "model")
    arguments = engine_arguments(tmp_path / "model", Case(family, recipe, capability, "", moe="auto"))
    arguments |= {"tp_size": 2, "ep_size": ep_size}
    with concurrent.futures.ProcessPoolExecutor(2, mp_context=in_process.forks()) as pool:
        ranks = [pool.submit(_differences, arguments, capability, rank, tmp_path / "store") for rank in range(2)]
        assert [rank.result() for rank in ranks] == [[], []]
