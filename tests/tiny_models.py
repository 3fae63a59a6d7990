"""Tiny random models of the supported families. Their dimensions fit 128-blocks, also when split over two ranks."""

import torch
import transformers

_TEXT = {
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DENSE = _TEXT | {"intermediate_size": 256}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_HYBRID = {
    "head_dim": 64,
    "shared_expert_intermediate_size": 256,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_VISION = {
    "depth": 1,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
_VISION_TOKENS = {
    "image_token_id": 252,
    "video_token_id": 253,
    "vision_start_token_id": 254,
    "vision_end_token_id": 255,
}
_LATENT = {
    "moe_intermediate_size": 256,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
}
_FAMILIES = {
    "llama": ("LlamaForCausalLM", _DENSE),
    "qwen3": ("Qwen3ForCausalLM", _DENSE | {"head_dim": 64}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _DENSE | _ROUTED | {"head_dim": 64}),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", _TEXT | _ROUTED | _HYBRID),
    "mixtral": ("MixtralForCausalLM", _DENSE | _LOCAL | {"head_dim": 64}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _DENSE | _LATENT),
    "granitemoe": ("GraniteMoeForCausalLM", _DENSE | _LOCAL | {"tie_word_embeddings": True}),
}
FAMILIES = tuple(_FAMILIES)
MOE_FAMILIES = FAMILIES[2:]


def tiny_config(family, **overrides):
    """`family` is one of FAMILIES. For Qwen3.5 the overrides go to the language model, but for `vision_config`."""
    architecture, settings = _FAMILIES[family]
    settings = settings | {"dtype": "bfloat16"} | overrides
    if family == "qwen3_5_moe":
        kinds = ("linear_attention", "full_attention")
        settings.setdefault("layer_types", [kinds[index % 2] for index in range(settings["num_hidden_layers"])])
        settings.setdefault("full_attention_interval", 2)
        settings["rope_parameters"] = dict(settings["rope_parameters"])
        vision = _VISION | {"out_hidden_size": settings["hidden_size"]} | settings.pop("vision_config", {})
        shared = {key: settings[key] for key in ("dtype", "tie_word_embeddings")}
        settings = {"text_config": settings, "vision_config": vision} | shared | _VISION_TOKENS
    return transformers.AutoConfig.for_model(family, architectures=[architecture], **settings)


def tiny_model(family, seed=0, **overrides):
    """A BF16 model in which every parameter and stored buffer depends on `seed`, and on nothing else."""
    config = tiny_config(family, **overrides)
    with torch.random.fork_rng(devices=[]):
        model = getattr(transformers, config.architectures[0])._from_config(config, dtype=config.dtype)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
        if name.endswith("e_score_correction_bias"):
            tensor.data = tensor.data.float()
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.data.copy_(noise * 0.04)
        else:
            # A norm starts at one or at zero, depending on how the family applies it.
            tensor.data.copy_(noise * 0.1 + float(bool((tensor == 1).all()) and "norm" in name))
    return model.eval()
