"""Every language model that both transformers and SGLang know, shrunken."""

import importlib
import importlib.metadata
import os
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
    "hunyuan_v1_moe": {
        "use_qk_norm": True,
        "moe_intermediate_size": 256,
        "use_mixed_mlp_moe": 1,
        "num_shared_expert": 1,
    },
}
# SGLang does not read this family's configuration as transformers writes it.
DEEPSEEK_V4 = tiny_models.DENSE | {"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"]}
DEEPSEEK_V4 |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64}
DEEPSEEK_V4 |= {"q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2, "sliding_window": 128, "dtype": "bfloat16"}
DEEPSEEK_V4 |= {"compress_ratios": [4, 128], "index_n_heads": 32, "index_head_dim": 128, "index_topk": 512}
DEEPSEEK_V4 |= {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DEEPSEEK_V4 |= {"num_hash_layers": 0, "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "swiglu_limit": 10.0}
DEEPSEEK_V4 |= {"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 256}}
DEEPSEEK_V4["rope_scaling"] |= {"beta_fast": 32, "beta_slow": 1}
DEEPSEEK_V4 |= {"compress_rope_theta": 160000, "rope_theta": 10000, "hc_mult": 4, "hc_sinkhorn_iters": 20}
DEEPSEEK_V4 |= {"hc_eps": 1e-6, "rms_norm_eps": 1e-6, "routed_scaling_factor": 1.5, "norm_topk_prob": True}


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
    if kind == "deepseek_v4":
        return DEEPSEEK_V4
    model = shrunken(kind)
    return model.config.to_dict() | EXTRA.get(kind, {}) | {"architectures": [MODELS[kind]], "dtype": "bfloat16"}


def register(kind):
    """The test environment hides most of SGLang's models."""
    from sglang.srt.models.registry import ModelRegistry

    os.environ["SGLANG_OPT_USE_TILELANG_MHC_PRE"] = "0"  # DeepSeek-V4's loader would compile kernels.
    name = MODELS[kind]
    ModelRegistry.models[name] = getattr(importlib.import_module(f"sglang.srt.models.{FILES[name]}"), name)
