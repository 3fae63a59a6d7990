"""A small embedded engine with two versions of its weights, and the bytes that a cold load of each gives."""

import functools
import itertools
import tempfile

import qrefit
from tests.live import differing, live_bytes
from tests.tiny_models import tiny_model

RECIPE = qrefit.Recipe(linear="fp8", moe="nvfp4")
EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
TOKENS = [[5, 9, 23, 41, 7, 11]]


@functools.cache
def _folder(seed):
    folder = tempfile.TemporaryDirectory()
    tiny_model("qwen3_moe", seed).save_pretrained(folder.name)
    return folder


def engine(seed=0, device="cpu"):
    return qrefit.EmbeddedEngine(_folder(seed).name, RECIPE, device=device)


def weights(seed):
    """Under the checkpoint's names, experts one by one, in layer order."""
    from qrefit._weights import Checkpoint

    return {name: tensor.clone() for name, tensor in Checkpoint(_folder(seed).name).items()}


@functools.cache
def cold(seed):
    return live_bytes(engine(seed))


def serves(live, seed):
    return differing(live_bytes(live), cold(seed)) == []


def scales_in_use(model):
    """The values of a model's NVFP4 activation scales."""
    from qrefit._weights import named_tensors

    return {float(scale) for scale in named_tensors(model).input_scales.values()}


def fail_at(monkeypatch, owner, name, call, error):
    original, calls = getattr(owner, name), itertools.count()

    def faulty(*args, **kwargs):
        result = original(*args, **kwargs)
        if next(calls) == call:
            raise error("injected")
        return result

    monkeypatch.setattr(owner, name, faulty)
