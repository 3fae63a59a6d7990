"""A draft's tensors are entries that a sync brings all of, or none. tests/sglang has the real engine's."""

import pytest
import torch

import qrefit
from qrefit._manifest import Manifest
from tests import drafts, refit

SHAPES = {"mtp.norm.weight": (256,), "mtp.fc.weight": (160, 320)}
SHAPES |= {f"mtp.layers.0.mlp.experts.{expert}.down_proj.weight": (160, 64) for expert in range(2)}


def draft(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in SHAPES.items()}


def engine(stored=None, recipe=None):
    return drafts.engine(refit._folder(0).name, stored or draft(0), recipe)


@pytest.mark.parametrize("options", [{}, {"staged": True}, {"delta": True}], ids=str)
@pytest.mark.parametrize("form", [dict, lambda tensors: iter(tensors.items())], ids=["mapping", "stream"])
def test_a_draft_is_kept_until_a_sync_brings_another(options, form):
    live, sizes = engine(), []
    with qrefit.connect(live, bucket_bytes=1 << 20, **options) as link:
        for seed, sent, kept in ((0, 1, 1), (1, None, 1), (1, 1, 1), (0, 2, 2), (0, None, 2), (0, 1, 1)):
            weights = refit.weights(seed)
            sizes.append(link.sync(form(weights | (draft(sent) if sent else {}))).bytes_sent)
            assert drafts.differing(live, weights | draft(kept)) == []
    assert "delta" in options or sizes[0] - sizes[1] >= sum(each.nbytes for each in draft(0).values())


def test_a_draft_that_is_stored_in_fp8_is_sent_so():
    def stored(tensors):
        quantized = qrefit.quantize(tensors["mtp.fc.weight"], "fp8")
        return tensors | {"mtp.fc.weight": quantized.data, "mtp.fc.weight_scale_inv": quantized.scale}

    live = engine(stored(draft(0)))
    with qrefit.connect(live) as link:
        link.sync(refit.weights(1) | draft(1))
    assert drafts.differing(live, refit.weights(1) | stored(draft(1))) == []


def test_a_frozen_draft_is_passed_over():
    live = engine(recipe=qrefit.Recipe(frozen=["mtp"]))
    with qrefit.connect(live) as link:
        link.sync(refit.weights(1) | draft(1))
    assert not live.receiver.manifest.draft and drafts.differing(live, refit.weights(1)) == []


def test_a_draft_whose_tensor_is_the_models_own_is_refused():
    live = engine()
    own, other = (holder.model for holder in live.holders)
    other.mtp.norm.weight = own.model.norm.weight
    with qrefit.connect(live) as link, pytest.raises(qrefit.SyncError, match=r"is the model's own model\.norm\.weight"):
        link.sync(refit.weights(1) | draft(1))


def test_a_trainer_that_knows_no_drafts_finds_the_same_model():
    served = engine().receiver.manifest
    told = served.to_dict()
    assert Manifest.from_dict(told).draft == served.draft != ()
    del told["draft"]
    assert Manifest.from_dict(told).digest == served.digest == Manifest.resolve(served.config, qrefit.Recipe()).digest


def test_engines_with_different_drafts_need_links_of_their_own():
    with pytest.raises(qrefit.RecipeError, match=r"only here: mtp"):
        qrefit.connect([engine(), engine({"mtp.norm.weight": torch.ones(256).bfloat16()})])
