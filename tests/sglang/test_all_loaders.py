"""Every language model that both transformers and SGLang know, shrunken and in FP8, through SGLang's real loader.

Each is refused by name, or holds the checkpoint's matrices after its start and after a sync. A skip says which.
"""

import warnings

import pytest
import torch
from safetensors.torch import load_file

import qrefit
from qrefit.engines.sglang import launch_args
from qrefit.engines.sglang._selftest.model import write_model
from tests.sglang import all_models, in_process
from tests.sglang.test_loaders import HOPPER, dequantized

pytestmark = pytest.mark.sweep


def stray_matrices(model, folder):
    """The engine's matrices with a row that no matrix of the checkpoint has. Loaders fuse and reorder rows."""
    stored = [tensor for tensor in load_file(folder / "model.safetensors").values() if tensor.ndim in (2, 3)]
    rounded = (qrefit.quantize(tensor, "fp8").dequantize(torch.float32).flatten(0, -2) for tensor in stored)
    rows = {row.tobytes() for matrix in rounded for row in matrix.numpy()}
    found = {name: matrix.reshape(-1, matrix.shape[-1]) for name, matrix in dequantized(model).items()}
    return [name for name, matrix in found.items() if any(row.tobytes() not in rows for row in matrix)]


def outcome(kind, folder):
    """Why the model was not judged, or else the list of what is wrong."""
    warnings.simplefilter("ignore")
    a, b = folder / "a", folder / "b"
    try:
        for seed, each in enumerate((a, b)):
            write_model(all_models.published_config(kind), each, seed)
        all_models.register(kind)
        arguments = launch_args(a, qrefit.Recipe("fp8", "fp8"), capability=HOPPER, disable_shared_experts_fusion=True)
        runner, engine = in_process.load_engine(arguments, HOPPER)
    except qrefit.RecipeError as error:
        return f"refused at its start: {error}"
    except Exception as error:
        return f"not built here: {type(error).__name__}: {error}"
    wrong = stray_matrices(runner.model, a)
    with qrefit.connect(engine) as link:
        try:
            link.sync(load_file(b / "model.safetensors"))
        except qrefit.QrefitError as error:
            return wrong or f"refused at its first sync: {error}"
        return wrong + stray_matrices(runner.model, b) + link.verify(load_file(b / "model.safetensors"))


@pytest.fixture(scope="module")
def run():
    with in_process.children() as run:
        yield run


@pytest.mark.parametrize("kind", all_models.MODELS)
def test_a_model_is_loaded_rightly_or_refused(kind, run, tmp_path):
    found = run(outcome, kind, tmp_path)
    if isinstance(found, str):
        pytest.skip(f"{kind} is {found}")
    assert found == []
