"""NVFP4 with a global scale for each token."""

import torch

import qrefit
from qrefit import _kernels
from qrefit._formats import FORMATS
from tests.tiny_models import tiny_model
from tests.trainers import gradients, logprobs, tokens

NVFP4 = FORMATS["nvfp4"]


def test_each_token_is_rounded_as_a_matrix_of_one_row_would_be():
    sizes = torch.tensor([1e-6, 1, 0, 1e6])[:, None]
    x = (torch.randn(4, 256, generator=torch.Generator().manual_seed(0)) * sizes).bfloat16()
    rounded = NVFP4.fake_quantize_input(x, None, "per_token")
    assert torch.equal(_kernels.fake_quantize_input(x, NVFP4, None, "per_token"), rounded)
    assert (rounded == qrefit.fake_quantize(x[:, None], "nvfp4")[:, 0]).float().mean() > 0.99


def test_qat_follows_the_engine_with_no_state(tmp_path):
    recipe, model = qrefit.Recipe("nvfp4", "nvfp4", activations="Token_Scales"), tiny_model("qwen3_moe", 1)
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    engine, names = qrefit.EmbeddedEngine(tmp_path, recipe, device="cpu"), list(model.state_dict())
    with qrefit.connect(engine) as link:
        qrefit.enable_qat(model, link.recipe)
        qrefit.calibrate(model, link.recipe, [tokens()])
        link.sync(model)
    assert torch.equal(engine.logprobs(tokens()), logprobs(model, tokens())) and list(model.state_dict()) == names
    assert all(each.isfinite().all() and each.any() for each in gradients(model, tokens()).values())
    qrefit.enable_qat(model, qrefit.Recipe("nvfp4", "nvfp4"))
    assert not torch.equal(engine.logprobs(tokens()), logprobs(model, tokens()))
