"""Tensors that no load makes or writes: those derived in a forward pass stay fresh, and `verify` sees the others."""

import pytest
import torch

import qrefit
from qrefit._receiver import Receiver
from tests import refit

ROUTER = "model.layers.1.mlp.gate.weight"
DERIVED = {
    "cast": lambda layer: layer.mlp.gate.weight.float(),
    "transposed": lambda layer: layer.mlp.gate.weight.T.contiguous(),
    "joined": lambda layer: torch.cat([layer.mlp.gate.weight, layer.input_layernorm.weight[None]]).float(),
}


def engine_that_keeps(derive):
    """As after a first forward pass. Serving engines run those in inference mode."""
    engine = refit.engine()
    layer = engine._model.model.layers[1]
    with torch.inference_mode():
        layer.mlp.kept = (derive(layer),)
    return engine, layer


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_a_late_copy_follows_its_weights_at_its_address(derive, monkeypatch):
    engine, layer = engine_that_keeps(derive)
    (kept,) = layer.mlp.kept
    old = kept.clone()
    with qrefit.connect(engine) as link:
        link.sync(refit.weights(1))
        assert layer.mlp.kept[0] is kept
        assert torch.equal(kept, derive(layer)) and not torch.equal(kept, old)
        assert link.verify(refit.weights(1)) == []

        refit.fail_at(monkeypatch, Receiver, "vote", 0, RuntimeError)
        with pytest.raises(qrefit.SyncError, match="still serves version 1"):
            link.sync(refit.weights(0))
        assert torch.equal(layer.mlp.gate.weight, refit.weights(1)[ROUTER])
        assert torch.equal(kept, derive(layer))

        with torch.inference_mode():
            kept.copy_(old)
        assert link.verify(refit.weights(1)) == ["model.layers.1.mlp.kept.0"]


@pytest.mark.parametrize("placeholder", [None, torch.empty(0)], ids=["none", "empty"])
def test_a_copy_that_appears_between_two_syncs_is_followed(placeholder):
    engine = refit.engine()
    gate = engine._model.model.layers[1].mlp.gate
    gate.register_buffer("wide", placeholder, persistent=False)
    gate.scratch = torch.zeros_like(gate.weight)
    with qrefit.connect(engine) as link:
        link.sync(refit.weights(1))
        gate.register_buffer("wide", gate.weight.float(), persistent=False)
        link.sync(refit.weights(0))
    assert torch.equal(gate.wide, refit.weights(0)[ROUTER].float())
    assert not gate.scratch.any()


def test_a_rearranged_copy_is_refused_by_name():
    engine, layer = engine_that_keeps(lambda layer: torch.nn.functional.pad(layer.mlp.gate.weight.flip(0), (0, 8)))
    with qrefit.connect(engine) as link, pytest.raises(qrefit.SyncError, match=f"mlp.kept.0 .* copy of {ROUTER}"):
        link.sync(refit.weights(1))
    assert torch.equal(layer.mlp.gate.weight, refit.weights(0)[ROUTER])


def test_a_copy_of_either_of_two_equal_weights_is_refused_by_name():
    engine, layer = engine_that_keeps(lambda layer: layer.input_layernorm.weight.float())
    layer.post_attention_layernorm.weight.copy_(layer.input_layernorm.weight)
    with qrefit.connect(engine) as link, pytest.raises(qrefit.SyncError, match=r"mlp\.kept\.0 .* cannot tell which"):
        link.sync(refit.weights(1))


def test_verify_sees_frozen_weights_and_tables(tmp_path):
    refit.tiny_model("qwen3_moe", 0).save_pretrained(tmp_path)
    engine = qrefit.EmbeddedEngine(tmp_path, qrefit.Recipe(frozen=["embed_tokens"]))
    names = ["model.embed_tokens.weight", "model.rotary_emb.inv_freq"]
    with qrefit.connect(engine) as link:
        assert link.verify(refit.weights(0)) == []
        for name in names:
            tensor = engine.live_tensors()[name].view(-1)
            tensor[[1, 2]] = tensor[[2, 1]]
        assert link.verify(refit.weights(0)) == names
