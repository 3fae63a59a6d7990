"""Checkpoints of tiny models with drafts, laid out as the published ones are."""

import json

import torch
from safetensors.torch import save_file

from qrefit._weights import Checkpoint
from tests.sglang import tiny_models

HIDDEN, VOCABULARY = tiny_models.COMMON["hidden_size"], tiny_models.COMMON["vocab_size"]
CHAIN = {"speculative_num_steps": 2, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 3}


def _random(**shapes):
    return {name.replace("__", "."): (0.05 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}


def _last_layer(family, seed, folder):
    """The tensors of a layer like the model's last, with other values."""
    tiny_models.build(family, seed + 2).save_pretrained(folder)
    tensors = Checkpoint(folder).items()
    return {name.removeprefix("model.layers.1."): each.clone() for name, each in tensors if ".layers.1." in name}


def _write(folder, tensors, **settings):
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _own(family, seed, folder):
    tiny_models.build(family, seed).save_pretrained(folder)
    return {name: each.clone() for name, each in Checkpoint(folder).items()}


def deepseek_mtp(seed, folder):
    """Returns the model's tensors and the draft's. The draft is one more layer, with copies of embedding and head."""
    draft = _last_layer(tiny_models.deepseek_v3, seed, folder)
    draft |= _random(enorm__weight=HIDDEN, hnorm__weight=HIDDEN, shared_head__norm__weight=HIDDEN)
    draft |= _random(eh_proj__weight=(HIDDEN, 2 * HIDDEN))
    draft |= _random(embed_tokens__weight=(VOCABULARY, HIDDEN), shared_head__head__weight=(VOCABULARY, HIDDEN))
    draft = {f"model.layers.2.{name}": each for name, each in draft.items()}
    own = _own(tiny_models.deepseek_v3, seed, folder)
    _write(folder, own | draft, num_nextn_predict_layers=1)
    return own, draft


def qwen_mtp(seed, folder):
    draft = {f"layers.0.{name}": each for name, each in _last_layer(tiny_models.qwen3_moe, seed, folder).items()}
    draft |= _random(pre_fc_norm_embedding__weight=HIDDEN, pre_fc_norm_hidden__weight=HIDDEN, norm__weight=HIDDEN)
    draft = {f"mtp.{name}": each for name, each in (draft | _random(fc__weight=(HIDDEN, 2 * HIDDEN))).items()}
    own = _own(tiny_models.qwen3_moe, seed, folder)
    _write(folder, own | draft)
    return own, draft


def _apart(seed, folder, draft, **settings):
    _write(folder / "draft", draft, num_hidden_layers=1, **settings)
    return _own(tiny_models.llama, seed, folder), {f"draft.{name}": each for name, each in draft.items()}


def llama_eagle(seed, folder):
    """The draft has a checkpoint of its own, in `folder / "draft"`."""
    layer = _last_layer(tiny_models.llama, seed, folder / "draft")
    draft = {f"layers.0.{name}": each for name, each in layer.items() if "input_layernorm" not in name}
    draft |= _random(fc__weight=(HIDDEN, 2 * HIDDEN), fc__bias=HIDDEN, embed_tokens__weight=(VOCABULARY, HIDDEN))
    return _apart(seed, folder, draft, architectures=["LlamaForCausalLMEagle"])


def llama_eagle3(seed, folder):
    """This one has a head of its own, for half of the vocabulary."""
    layer = _last_layer(tiny_models.llama, seed, folder / "draft") | _random(hidden_norm__weight=HIDDEN)
    for name in ("self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"):
        layer[name] = layer[name].repeat(1, 2)
    draft = {f"midlayer.{name}": each for name, each in layer.items()} | {"d2t": torch.arange(VOCABULARY // 2)}
    draft |= _random(fc__weight=(HIDDEN, 2 * HIDDEN), norm__weight=HIDDEN, lm_head__weight=(VOCABULARY // 2, HIDDEN))
    settings = {"draft_vocab_size": VOCABULARY // 2, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 0]}}
    return _apart(seed, folder, draft, architectures=["LlamaForCausalLMEagle3"], **settings)
