"""An adapter by itself is read as an engine would compute it, or refused."""

import json

import pytest
import torch

import qrefit
from qrefit._manifest import Manifest
from qrefit._weights.lora import read_lora
from tests import refit
from tests.qat.test_adapters import adapted, peft
from tests.tiny_models import tiny_model

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def manifest():
    return Manifest.resolve(tiny_model("llama"), qrefit.Recipe())


def test_fused_matrices_that_it_leaves_out_are_zeros(manifest):
    model = adapted(tiny_model("llama"), target_modules=["q_proj"])
    config, tensors = read_lora(model, manifest, None)
    assert config == {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": ["k_proj", "q_proj", "v_proj"]}
    assert torch.equal(
        tensors[f"{QUERY}.lora_B.weight"], model.get_parameter(f"{QUERY}.lora_B.default.weight").bfloat16()
    )
    assert len(tensors) == 12 and all(bool(tensor.any()) == ("q_proj" in name) for name, tensor in tensors.items())


def test_a_folder_reads_as_people_save_it(manifest, tmp_path):
    model = adapted(tiny_model("llama"), use_rslora=True)
    model.save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    text = json.dumps(json.loads(file.read_text()) | {"peft_type": "lora"}, indent=1)
    file.write_text(f"{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert read_lora(tmp_path, manifest, None).config == read_lora(model, manifest, None).config
    file.write_text(text.replace('"lora_alpha": 6', '"lora_alpha": "many"'))
    with pytest.raises(qrefit.QrefitError, match="Cannot read the adapter"):
        read_lora(tmp_path, manifest, None)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "another kind"),
        ({"alpha_pattern": {"q_proj": 2}}, "alphas"),
        ({"rank_pattern": {"v_proj": 2}}, r"v_proj needs a lora_A of \[4, "),
        ({"modules_to_save": ["lm_head"]}, "trained in full|no lora_A or lora_B"),
        ({"target_modules": ["lm_head"]}, "no projection|no lora_A or lora_B"),
    ],
)
def test_what_an_engine_would_compute_otherwise_is_refused(manifest, tmp_path, settings, cause):
    model = adapted(tiny_model("llama"), **settings)
    model.save_pretrained(tmp_path)
    for given in (model, tmp_path):
        with pytest.raises(qrefit.QrefitError, match=cause):
            read_lora(given, manifest, None)


def test_tensors_are_checked(manifest):
    tensors = peft.get_peft_model_state_dict(adapted(tiny_model("llama")))
    first = f"{QUERY}.lora_A.weight"
    for given, alpha, cause in [
        (tensors, None, "Give `alpha`"),
        (tensors, "6", "a number above 0"),
        ({}, 6, "no LoRA adapter"),
        (tensors | {first: tensors[first] * torch.nan}, 6, "NaN"),
        ({name: each for name, each in tensors.items() if name != first}, 6, "needs a lora_A.*has none"),
        (tensors | {first.replace("layers.0", "layers.9"): tensors[first]}, 6, "no linear layer"),
        (3, 6, "not a int"),
    ]:
        with pytest.raises(qrefit.QrefitError, match=cause):
            read_lora(given, manifest, alpha)


def test_an_engine_that_serves_no_adapters_says_so():
    with qrefit.connect(refit.engine()) as link, pytest.raises(qrefit.SyncError, match="serves no adapters"):
        link.sync_lora(adapted(tiny_model("qwen3_moe")), "policy")
