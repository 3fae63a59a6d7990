"""Small random transformers models whose projections are whole 128 x 128 blocks."""

import torch
import transformers

COMMON = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
COMMON |= {"max_position_embeddings": 512, "tie_word_embeddings": False, "num_experts_per_tok": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def qwen3_moe():
    config = transformers.Qwen3MoeConfig(**COMMON, **HEADS, head_dim=128, num_experts=4, moe_intermediate_size=128)
    return transformers.Qwen3MoeForCausalLM(config)


def qwen3_5_moe():
    text = COMMON | HEADS | {"head_dim": 128, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    text |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    text |= {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [6, 5, 5]}
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
    vision |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text | {"rope_parameters": rope}, vision_config=vision, tie_word_embeddings=False
    )
    return transformers.Qwen3_5MoeForConditionalGeneration(config)


def deepseek_v3():
    attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 128}
    attention |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 256}
    attention |= {"rope_parameters": rope}
    experts = {"n_routed_experts": 4, "n_shared_experts": 1, "moe_intermediate_size": 128, "first_k_dense_replace": 1}
    experts |= {
        "n_group": 1,
        "topk_group": 1,
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    }
    return transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**COMMON, **attention, **experts))


def granite_moe():
    return transformers.GraniteMoeForCausalLM(transformers.GraniteMoeConfig(**COMMON, **HEADS, num_local_experts=4))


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
