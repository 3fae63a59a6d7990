"""Builds a Megatron model from a transformers configuration, and shards a checkpoint into it as the bridges do."""

import functools
import re

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp

import qrefit
from qrefit._formats import FORMATS
from tests.tiny_models import tiny_model

LAYOUTS = {
    "data": {},
    "tensor": {"tensor_model_parallel_size": 2},
    "expert": {"expert_model_parallel_size": 2},
    "both": {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1},
    "pipeline": {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2},
}
_PLAIN = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
_IN_LAYER = {
    "input_layernorm": "input_layernorm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.router": "mlp.gate",
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    "self_attention.out_proj": "linear_attn.out_proj",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
    "self_attention.out_norm": "linear_attn.norm",
}
_FUSED_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "self_attention.linear_q_up_proj": "self_attn.q_a_layernorm",
    "self_attention.linear_kv_up_proj": "self_attn.kv_a_layernorm",
    "mlp.linear_fc1": "post_attention_layernorm",
}


@functools.lru_cache(maxsize=1)
def _use(layout):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**LAYOUTS[layout], create_gloo_process_groups=False)


@functools.cache
def checkpoint(family, **sizes):
    """The configuration, and the tensors by checkpoint name. Rows differ in size, so that a wrong block shows."""
    model = tiny_model(family, **sizes)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data = weight.data.bfloat16().to(weight.dtype)  # Megatron keeps no parameter in float32.
        if "proj" in name and weight.ndim > 1:
            weight.data *= 0.5 + torch.rand((*weight.shape[:-1], 1), generator=generator)
    return model, dict(qrefit.export(model, qrefit.Recipe()))


def exported(model, recipe):
    """The dequantized export, in a dialect whose scales are multipliers."""
    dialect = "modelopt" if "nvfp4" in (recipe.linear, recipe.moe) else "compressed-tensors"
    tensors, result = dict(qrefit.export(model, recipe, dialect=dialect)), {}
    for key, data in tensors.items():
        name = key.removesuffix("_packed")
        scale = tensors.get(f"{name}_scale", tensors.get(f"{name}_scale_inv"))
        if scale is not None:
            format = recipe.moe if ".experts." in name else recipe.linear
            data = qrefit.QuantizedTensor(
                format, data.view(FORMATS[format].data_dtype), scale, tensors.get(f"{name}_scale_2")
            ).dequantize(torch.bfloat16)
        result[name] = data
    return result


def build(config, tensors, layout, edit_spec=None, dtype=torch.bfloat16, padding=0, tied=False, **settings):
    """This rank's chunks."""
    _use(layout)
    config = config.get_text_config()
    experts = getattr(config, "n_routed_experts", None) or getattr(config, "num_experts", None)
    experts = experts or getattr(config, "num_local_experts", None)
    common = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": getattr(config, "intermediate_size", 256),
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": config.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "activation_func": F.silu,
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
    }
    if experts:
        common |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": getattr(config, "moe_intermediate_size", common["ffn_hidden_size"]),
            "sequence_parallel": layout in ("tensor", "both"),
            "moe_router_load_balancing_type": "none",
        }
    kind = TransformerConfig
    if config.model_type == "deepseek_v3":
        kind = MLATransformerConfig
        common |= {name: getattr(config, name) for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")} | {
            "qk_head_dim": config.qk_nope_head_dim,
            "qk_pos_emb_head_dim": config.qk_rope_head_dim,
            "rope_type": "rope",
            "moe_layer_freq": [0] + [1] * (config.num_hidden_layers - 1),
            "moe_shared_expert_intermediate_size": config.moe_intermediate_size,
        }
    if hasattr(config, "linear_num_key_heads"):
        names = ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads", "conv_kernel_dim")
        common |= {f"linear_{name}": getattr(config, f"linear_{name}") for name in names} | {
            "attention_output_gate": True,
            "moe_shared_expert_intermediate_size": config.shared_expert_intermediate_size,
            "moe_shared_expert_gate": True,
        }
    megatron, chunks = kind(**common | LAYOUTS[layout] | settings), []
    for stage in (0, 1) if layout == "pipeline" else (None,):
        spec = get_gpt_decoder_block_spec(megatron, False, normalization="RMSNorm", vp_stage=stage)
        if kind is MLATransformerConfig:
            for layer in spec.layer_specs:
                # Only Transformer Engine has this model's attention, so tests run its projections one by one.
                layer.submodules.self_attention.submodules.core_attention = IdentityOp
        if edit_spec:
            edit_spec(spec.layer_specs)
        drafts = get_gpt_mtp_block_spec(megatron, spec, False, vp_stage=stage) if megatron.mtp_num_layers else None
        model = GPTModel(
            megatron,
            spec,
            config.vocab_size + padding,
            64,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            position_embedding_type="rope",
            rotary_base=config.rope_parameters["rope_theta"],
            parallel_output=False,
            share_embeddings_and_output_weights=tied,
            mtp_block_spec=drafts,
            vp_stage=stage,
        )
        for parameter in model.parameters():
            parameter.data = torch.ones_like(parameter, dtype=dtype)
        chunks.append(load(model, tensors))
    return chunks


def load(model, tensors):
    tensors = {name.replace("language_model.", ""): tensor for name, tensor in tensors.items()}
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("expert_bias")]
    for name, parameter in (*model.named_parameters(), *biases):
        if (shard := _shard(model, name, tensors)) is not None:
            assert shard.shape == parameter.shape, name
            parameter.data.copy_(shard)
    return model


def _shard(model, name, tensors):
    """None for a parameter that no test depends on."""
    group = parallel_state.get_tensor_model_parallel_group()
    if name.startswith("mtp."):
        return None
    if name in _PLAIN:
        tensor = tensors.get(_PLAIN[name], tensors["model.embed_tokens.weight"])
        if tensor.ndim == 1:
            return tensor
        return _own(F.pad(tensor, (0, 0, 0, model.vocab_size - len(tensor)), value=7.0), group)
    index, module, leaf = re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)\.(\w+)", name).groups()
    layer, config = model.decoder.layers[int(index)], model.config
    prefix = f"model.layers.{layer.layer_number - 1}."
    own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    for old, new in (("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
        own = {key.replace(old, new): tensor for key, tensor in own.items()}
    own = {key.replace("shared_expert.", "shared_experts."): tensor for key, tensor in own.items()}

    if leaf == "layer_norm_weight":
        return own[f"{_FUSED_NORMS[module]}.weight"]
    if leaf == "expert_bias":
        return own["mlp.gate.e_score_correction_bias"]
    if leaf == "gate_weight":
        return own["mlp.shared_expert_gate.weight"]
    if leaf in ("A_log", "dt_bias"):
        return _own(own[f"linear_attn.{leaf}"], group)
    if module.endswith("conv1d"):
        sizes = [len(part) for part in _delta_parts(own, config)[:3]]
        return torch.cat([_own(part, group) for part in own["linear_attn.conv1d.weight"].split(sizes)])
    if module.endswith("q_layernorm"):
        return own["self_attn.q_a_layernorm.weight" if config.multi_latent_attention else "self_attn.q_norm.weight"]
    if module in _IN_LAYER:
        tensor = own[f"{_IN_LAYER[module]}.{leaf}"]
        if leaf == "bias":
            return tensor
        return _own(tensor, group, int(module.endswith((".linear_proj", ".out_proj")))) if "proj" in module else tensor
    if module.endswith("linear_qkv"):
        groups = config.num_query_groups
        q, k, v = (own[f"self_attn.{each}_proj.{leaf}"] for each in "qkv")
        queries = q.unflatten(0, (config.num_attention_heads, -1)).chunk(1 + config.attention_output_gate, 1)
        parts = [*(part.flatten(0, 1) for part in queries), k, v]
        return _own(torch.cat([part.chunk(groups)[place] for place in range(groups) for part in parts]), group)
    if module.endswith("in_proj"):
        return torch.cat([_own(part, group) for part in _delta_parts(own, config)])
    if module.startswith("mlp.experts"):
        group, numbers = parallel_state.get_expert_tensor_parallel_group(), layer.mlp.local_expert_indices
        if leaf in ("weight1", "weight2"):
            stack = [_mlp(own, f"mlp.experts.{number}", leaf[-1], group).t() for number in numbers]
            return torch.stack(stack).reshape(model.get_parameter(name).shape)
        place = int(re.search(r"\d+", module.replace("fc1", "").replace("fc2", "") + leaf)[0])
        return _mlp(own, f"mlp.experts.{numbers[place]}", module[-1], group)
    if "linear_fc" in module:
        return _mlp(own, module.rpartition(".")[0], module[-1], group, leaf)
    return None


def _own(tensor, group, dim=0):
    return tensor.chunk(group.size(), dim)[group.rank()]


def _mlp(tensors, block, which, group, kind="weight"):
    if which == "2":
        down = tensors[f"{block}.down_proj.{kind}"]
        return _own(down, group, 1) if kind == "weight" else down
    return torch.cat([_own(tensors[f"{block}.{leaf}_proj.{kind}"], group) for leaf in ("gate", "up")])


def _delta_parts(tensors, config):
    """The query, key, value, gate, beta and alpha of a gated delta net."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    qkv, *rest = (tensors[f"linear_attn.in_proj_{leaf}.weight"] for leaf in ("qkv", "z", "b", "a"))
    return [*qkv.split([keys, keys, values]), *rest]
