"""A link repeats the launches of its last sync only while they give the bytes of a whole pass."""

import gc
import weakref

import pytest
import torch

import qrefit
from qrefit._sender.collector import Collector
from tests import refit
from tests.live import differing, live_bytes
from tests.refit import EXPERT, serves
from tests.tiny_models import tiny_model

OTHER, NORM = EXPERT.replace("up_proj", "gate_proj"), "model.norm.weight"
SQUARE = "model.layers.0.self_attn.o_proj.weight"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def passes(monkeypatch):
    """An item for each whole pass over the weights."""
    counted, batches = [], Collector.batches
    refit.cold(0), refit.cold(1)  # A cold load makes one too.
    monkeypatch.setattr(Collector, "batches", lambda *args: (counted.append(1), batches(*args))[1])
    return counted


@pytest.fixture
def warm(device):
    """An engine, a link that has kept its launches, and the weights."""
    engine, weights = refit.engine(device=device), {name: each.to(device) for name, each in refit.weights(0).items()}
    with qrefit.connect(engine, bucket_bytes=200_000) as link:
        link.sync(weights)
        with torch.inference_mode():
            link.sync(weights)
        yield engine, link, weights


def test_new_values_in_the_same_tensors_need_no_pass(warm, passes):
    engine, link, weights = warm
    for seed, factor in ((1, 8), (1, 1), (0, 1)):  # A global scale must fall again.
        for name, values in refit.weights(seed).items():
            weights[name].copy_(values * factor)
        link.sync(weights)
        assert serves(engine, seed) == (factor == 1)
    assert not passes
    assert link.verify(weights) == [] and len(passes) == 1


def test_nan_is_named_and_then_forgotten(warm, passes):
    engine, link, weights = warm
    kept, weights[EXPERT][1, 2] = weights[EXPERT].clone(), torch.nan
    with pytest.raises(qrefit.SyncError, match=f"{EXPERT} holds NaN.*still serves version 2"):
        link.sync(weights)
    weights[EXPERT].copy_(kept)
    link.sync(weights)
    assert serves(engine, 0) and not passes


def swap_names(weights):
    names = {EXPERT: OTHER, OTHER: EXPERT}
    return {names.get(name, name): tensor for name, tensor in weights.items()}


def set_data(name, change):
    def apply(weights):
        weights[name].data = change(weights[name].data)
        return weights

    return apply


CHANGES = {
    "names": swap_names,
    "moved": set_data(EXPERT, lambda data: data * 2),
    "transposed": set_data(SQUARE, lambda data: data.as_strided(data.shape, (1, len(data)))),
    "retyped": set_data(NORM, lambda data: data.view(torch.float16)),
    "negated": lambda weights: weights | {NORM: torch._neg_view(weights[NORM])},
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_change_is_followed(warm, change):
    engine, link, weights = warm
    weights = CHANGES[change](weights)
    for _ in range(3):
        link.sync(weights)
        assert not serves(engine, 0) and link.verify(weights) == []
        for tensor in weights.values():
            tensor.mul_(2)


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda weights: weights[EXPERT].untyped_storage().resize_(0), "has no memory for its values"),
        (set_data(EXPERT, torch.flatten), "has shape"),
        (lambda weights: weights.pop(EXPERT), "is missing"),
    ],
)
def test_bad_weights_are_still_refused(warm, spoil, expected):
    _, link, weights = warm
    spoil(weights)
    for _ in range(2):
        with pytest.raises(qrefit.SyncError, match=f"{EXPERT} {expected}.*still serves version 2"):
            link.sync(weights)


def test_a_pass_that_reads_copies_is_not_repeated(warm, passes):
    _, link, weights = warm
    weights[EXPERT] = weights[EXPERT].double()
    for _ in range(4):
        weights[EXPERT].mul_(2)
        link.sync(weights)
    assert len(passes) == 4 and link.verify(weights) == []


def test_it_holds_neither_weights_nor_buffers(warm):
    engine, link, weights = warm
    buffer = weakref.ref(link._parts.outlet._buffers[0].tensor.untyped_storage())
    link._free_buffers()
    gc.collect()
    assert buffer() is None
    for name, values in refit.weights(1).items():
        weights[name].copy_(values)
    link.sync(weights)
    assert serves(engine, 1)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in weights.values()]
    weights.clear()
    assert not any(storage() is not None for storage in storages)


def test_a_module_s_activation_scales_are_the_new_ones(device, passes):
    model, engines = tiny_model("qwen3_moe", 1).to(device), [refit.engine(device=device) for _ in range(2)]
    qrefit.enable_qat(model, refit.RECIPE)
    passes.clear()
    with qrefit.connect(engines[0]) as link:
        for _ in range(2):
            link.sync(model)
        before = live_bytes(engines[0])
        model(torch.tensor(refit.TOKENS, device=device))
        link.sync(model)
    assert len(passes) == 2 and differing(live_bytes(engines[0]), before)
    with qrefit.connect(engines[1]) as link:
        link.sync(model)
    assert differing(*map(live_bytes, engines)) == []
