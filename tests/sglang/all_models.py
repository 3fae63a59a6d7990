"""Every language model that both transformers and SGLang know, shrunken."""

import importlib
import importlib.metadata
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.sglang import tiny_models

SIZES = tiny_models.DENSE | tiny_models.GROUPED | tiny_models.LATENT | {"head_dim": 128, "num_experts_per_tok": 2}
SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "moe_num_experts"), 4) | {"moe_k": 2, "moe_topk": 2}
SIZES |= dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size", "ffn_dim", "n_inner"), 256)
SIZES |= {"word_embed_proj_dim": 256, "rotary_dim": 64, "moe_layer_end_index": 1, "num_dense_layers": 1}
# What SGLang reads from the published configurations of some models, and transformers' defaults lack.
EXTRA = {
    "phi": {"n_inner": 256},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True},
    "hunyuan_v1_dense": {"use_qk_norm": True},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": tiny_models.HYBRID,
    "deepseek_v4": {"compress_ratios": [0, 4], "num_hash_layers": 0, "o_groups": 2, "o_lora_rank": 128}
    | {"head_dim": 512, "num_key_value_heads": 1, "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc"},
}


def model_files():
    """From each class that SGLang defines to its module."""
    folder = Path(importlib.metadata.distribution("sglang").locate_file("sglang/srt/models"))
    sources = {file.stem: file.read_text() for file in sorted(folder.glob("*.py"))}
    return {name: stem for stem, text in sources.items() for name in re.findall(r"^class (\w+)", text, re.MULTILINE)}


FILES = model_files()
MODELS = {kind: name for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in FILES}


def shrunken(kind):
    default = transformers.AutoConfig.for_model(kind)
    if default.sub_configs:
        raise ValueError("its configuration is nested")
    sizes = {key: size for key, size in SIZES.items() if default.attribute_map.get(key, key) in default.to_dict()}
    sizes.pop("tie_word_embeddings", None)
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
        sizes |= tiny_models.SIGMOID | {"rope_parameters": dict(tiny_models.YARN)}
    config = transformers.AutoConfig.for_model(kind, **sizes | EXTRA.get(kind, {}))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 3e7:
            raise ValueError("it stays large")
    return transformers.AutoModelForCausalLM.from_config(config)


def published_config(kind):
    """With the fields that SGLang reads, and transformers does not write."""
    model = shrunken(kind)
    return model.config.to_dict() | EXTRA.get(kind, {}) | {"architectures": [MODELS[kind]], "dtype": "bfloat16"}


def register(kind):
    """The test environment hides most of SGLang's models."""
    from sglang.srt.models.registry import ModelRegistry

    name = MODELS[kind]
    ModelRegistry.models[name] = getattr(importlib.import_module(f"sglang.srt.models.{FILES[name]}"), name)
