"""The engine ends with the same bytes whatever the bucket size, the order and the form of the weights."""

import random
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qrefit
from qrefit import _kernels
from qrefit._sender import collector
from tests import refit
from tests.refit import serves
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def engine():
    return refit.engine()


def through_one_buffer(pairs):
    """As a trainer that gathers each tensor into the same memory."""
    buffer = torch.empty(max(tensor.numel() for _, tensor in pairs), dtype=torch.bfloat16)
    for name, tensor in pairs:
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
        buffer.fill_(torch.nan)


def transposed(pairs):
    return [(name, tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor) for name, tensor in pairs]


def mixed_precision(pairs):
    """Float32 masters that are not BF16 values, but round to them."""
    return [(name, t.float() * (1 + 2**-10) if n % 2 else t) for n, (name, t) in enumerate(pairs)]


@settings(max_examples=40)
@given(
    bucket_bytes=st.integers(1, 2_000_000),
    order=st.integers(0, 999),
    stacked=st.booleans(),
    form=st.sampled_from([dict, iter, through_one_buffer, transposed, mixed_precision]),
    large=st.sampled_from([1, 16 << 20]),
)
def test_any_size_order_and_form(engine, bucket_bytes, order, stacked, form, large):
    seed = int(serves(engine, 0))
    pairs = list((tiny_model("qwen3_moe", seed).state_dict() if stacked else refit.weights(seed)).items())
    random.Random(order).shuffle(pairs)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.setattr(collector, "_LARGE", large)
        with qrefit.connect(engine, bucket_bytes=bucket_bytes) as link:
            link.sync(form(pairs))
    assert serves(engine, seed)


def test_a_stream_out_of_order_warns_once(tmp_path):
    model = tiny_model("llama", num_hidden_layers=8)
    model.save_pretrained(tmp_path)
    pairs = list(model.state_dict().items())
    with qrefit.connect(qrefit.EmbeddedEngine(tmp_path, qrefit.Recipe(linear="mxfp8"), device="cpu")) as link:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            link.sync(iter(pairs))
            assert not caught
            link.sync(iter(sorted(pairs, key=lambda pair: pair[0].split(".")[3:])))
        assert ["layer by layer" in str(warning.message) for warning in caught] == [True]


def test_a_bucket_takes_one_launch_for_each_format(engine, monkeypatch):
    launches = []
    for name in ("measure", "quantize_into", "copy_into"):
        real = getattr(_kernels, name)
        monkeypatch.setattr(_kernels, name, lambda *args, name=name, real=real: (launches.append(name), real(*args)))
    with qrefit.connect(engine) as link:
        link.sync(refit.weights(1))
    assert sorted(launches) == ["copy_into", "measure", "quantize_into", "quantize_into"]


def test_frozen_tensors_keep_the_checkpoints_values(tmp_path):
    old, new = tiny_model("qwen3_moe", 0), tiny_model("qwen3_moe", 1)
    frozen = ("layers.0.self_attn", "embed_tokens", "layers.1.input_layernorm")
    recipe = qrefit.Recipe(linear="fp8", moe="mxfp4", frozen=frozen)
    old.save_pretrained(tmp_path / "old")
    engine = qrefit.EmbeddedEngine(tmp_path / "old", recipe, device="cpu")
    with qrefit.connect(engine) as link:
        link.sync(new)
        assert link.verify(new) == []
    new.load_state_dict({n: t for n, t in old.state_dict().items() if any(f in n for f in frozen)}, strict=False)
    new.save_pretrained(tmp_path / "mixed")
    cold = qrefit.EmbeddedEngine(tmp_path / "mixed", recipe, device="cpu")
    assert refit.differing(refit.live_bytes(engine), refit.live_bytes(cold)) == []
