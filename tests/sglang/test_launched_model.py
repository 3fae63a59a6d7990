"""What `launch_args` decides reaches SGLang's real loader, and comes back in the handshake."""

import os
import shutil

import qrefit
from qrefit import Recipe
from qrefit._weights import Checkpoint
from qrefit.engines.sglang import launch_args
from tests.sglang import in_process, tiny_models


def from_the_hubs_cache(cache, recipe, folder):
    from huggingface_hub import constants

    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache)}
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = True, str(cache)
    backends = {"fp8_gemm_runner_backend": "triton", "moe_runner_backend": "triton"}
    arguments = launch_args("org/model", recipe, capability=(9, 0), revision="moe", **backends)
    with qrefit.connect(in_process.load_engine(arguments, (9, 0))[1], recipe) as link:
        return link.recipe, link.verify(Checkpoint(folder))


def test_an_engine_serves_the_revision_and_says_what_its_kernels_do(run, checkpoints, tmp_path):
    repository, folder = tmp_path / "models--org--model", checkpoints("qwen3_moe")[0]
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("moe", "b" * 40)):
        (repository / "refs" / branch).write_text(commit)
    tiny_models.build(tiny_models.llama, 0).save_pretrained(repository / "snapshots" / ("a" * 40))
    shutil.copytree(folder, repository / "snapshots" / ("b" * 40))
    served, differing = run(from_the_hubs_cache, tmp_path, Recipe("fp8", "fp8", scale_rule="round_up"), folder)
    assert (served, differing) == (Recipe("fp8", "fp8", scale_rule="round_up", activations="float_scales"), [])
