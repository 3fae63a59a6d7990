"""Small random transformers models whose projections are whole 128 x 128 blocks."""

import torch
import transformers

COMMON = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
COMMON |= {"max_position_embeddings": 512, "tie_word_embeddings": False}
DENSE = COMMON | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
COMMON |= {"num_experts_per_tok": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
GROUPED = {"n_routed_experts": 4, "n_shared_experts": 1, "moe_intermediate_size": 128, "first_k_dense_replace": 1}
GROUPED |= {"n_group": 1, "topk_group": 1}
SIGMOID = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 128}
LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 256}
HYBRID = COMMON | HEADS | {"head_dim": 128, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
HYBRID |= {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DENSE, **HEADS))


def phi3():
    return transformers.Phi3ForCausalLM(transformers.Phi3Config(**DENSE, **HEADS))


def gemma3():
    attention = {"head_dim": 128, "query_pre_attn_scalar": 128, "sliding_window": 64}
    attention |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window_pattern": 2}
    scaled = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}  # SGLang 0.5.12 insists on a factor.
    plain = {"rope_type": "default", "rope_theta": 1e4}
    attention |= {"rope_parameters": {"full_attention": scaled, "sliding_attention": plain}}
    config = transformers.Gemma3TextConfig(**DENSE | {"tie_word_embeddings": True}, **HEADS, **attention)
    return transformers.Gemma3ForCausalLM(config)


def glm4_moe():
    config = transformers.Glm4MoeConfig(**COMMON, **HEADS, **GROUPED, head_dim=128, use_qk_norm=True)
    return transformers.Glm4MoeForCausalLM(config)


def glm_moe_dsa():
    indexer = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 64, "mlp_layer_types": ["dense", "sparse"]}
    config = transformers.GlmMoeDsaConfig(
        **COMMON, **LATENT, **GROUPED, **SIGMOID, **indexer, rope_parameters=dict(YARN)
    )
    return transformers.GlmMoeDsaForCausalLM(config)


def qwen3_next():
    return transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig(**HYBRID))


def qwen3_moe():
    experts = {"num_experts": 4, "moe_intermediate_size": 128, "norm_topk_prob": True}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**COMMON, **HEADS, **experts, head_dim=128))


def qwen3_5_moe():
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [6, 5, 5]}
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
    vision |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
    config = transformers.Qwen3_5MoeConfig(
        text_config=HYBRID | {"rope_parameters": rope}, vision_config=vision, tie_word_embeddings=False
    )
    return transformers.Qwen3_5MoeForConditionalGeneration(config)


def deepseek_v3():
    config = transformers.DeepseekV3Config(**COMMON, **LATENT, **GROUPED, **SIGMOID, rope_parameters=dict(YARN))
    return transformers.DeepseekV3ForCausalLM(config)


def granite_moe():
    return transformers.GraniteMoeForCausalLM(transformers.GraniteMoeConfig(**COMMON, **HEADS, num_local_experts=4))


def gpt_oss():
    """As in the published models, its width is no multiple of Marlin's tiles."""
    sizes = COMMON | HEADS | {"num_local_experts": 4, "intermediate_size": 160, "head_dim": 64, "swiglu_limit": 7.0}
    return transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes))


def qwen3_vl_moe():
    text = COMMON | HEADS | {"head_dim": 128, "num_experts": 4, "moe_intermediate_size": 384, "norm_topk_prob": True}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"out_hidden_size": text["hidden_size"]}
    )
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**COMMON, **HEADS, num_local_experts=4))


def build(family, seed, loud_experts=False):
    """Every tensor depends on the seed, norms and router biases too, but for the vision tower's.

    Norms near zero keep a change of routing from moving the output much. `loud_experts` is for when it should.
    """
    torch.manual_seed(0)
    model = family().bfloat16()
    model.config.architectures = [type(model).__name__]
    model.config.dtype = torch.bfloat16
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if ".visual." not in name:
            tensor.normal_(std=0.05 * (1 + seed))
        if loud_experts and "post_attention_layernorm" in name:
            tensor += 1
    return model
