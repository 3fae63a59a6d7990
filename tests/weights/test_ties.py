"""transformers loads a checkpoint untied if its head differs from its embedding, whatever the configuration says."""

import json

import pytest
import torch

import qrefit
from tests.tiny_models import tiny_model

REFUSAL = "tied in the model's configuration, but have different values"


@pytest.fixture
def untied(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path / "untied")
    config = tmp_path / "untied" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    return model


def test_such_a_checkpoint_is_neither_exported_nor_served(untied, tmp_path):
    with pytest.raises(qrefit.QrefitError, match=REFUSAL):
        qrefit.save(tmp_path / "untied", qrefit.Recipe("fp8"), tmp_path / "saved")
    with pytest.raises(qrefit.QrefitError, match=REFUSAL):
        qrefit.EmbeddedEngine(tmp_path / "untied", None, device="cpu")


@pytest.mark.parametrize(
    "form", [lambda model: model, torch.nn.Module.state_dict, lambda m: iter(m.state_dict().items())]
)
def test_a_head_that_the_engine_ties_must_equal_the_embedding(untied, tmp_path, form):
    tiny_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "tied")
    with qrefit.connect(qrefit.EmbeddedEngine(tmp_path / "tied", None, device="cpu")) as link:
        with pytest.raises(qrefit.SyncError, match=f"{REFUSAL}.*still serves version 0"):
            link.sync(form(untied))
        untied.lm_head.weight.data = untied.model.embed_tokens.weight.data.float()
        assert link.sync(form(untied)).version == 1
