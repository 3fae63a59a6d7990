"""What checkpoints call the tensors of a Megatron layer, and which of a projection's rows each matrix has."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from qrefit._manifest.entry import EXPERT
from qrefit._qat.megatron.internals import Linear

# In both tables, the first spelling is the one that is assumed where no checkpoint is named.
_BLOCKS = {
    "attention": ("self_attn", "attention"),
    "delta": ("linear_attn",),
    "mlp": ("mlp", "feed_forward"),
    "shared": ("mlp.shared_experts", "mlp.shared_expert"),
    "gated_shared": ("mlp.shared_expert", "mlp.shared_experts"),
    "experts": (f"mlp.experts.{EXPERT}", f"block_sparse_moe.experts.{EXPERT}"),
}
_LEAVES: dict[str, tuple[tuple[str, ...], ...]] = {
    "qkv": (("q_proj", "k_proj", "v_proj"),),
    "o": (("o_proj",), ("dense",)),
    "q": (("q_proj",),),
    "q_a": (("q_a_proj",),),
    "q_b": (("q_b_proj",),),
    "kv_a": (("kv_a_proj_with_mqa",),),
    "kv_b": (("kv_b_proj",),),
    "delta_in": (("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("in_proj_qkvz", "in_proj_ba")),
    "delta_out": (("out_proj",),),
    "gate_up": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up": (("up_proj",),),
    "down": (("down_proj",), ("w2",)),
}
_BEFORE_ATTENTION = ("input_layernorm",)
# Where a checkpoint has both, the second is another norm, on the attention's output.
_BEFORE_MLP = ("pre_feedforward_layernorm", "post_attention_layernorm")
# The modules of a layer that may be a norm, or a linear that has one.
NORMS = {
    "input_layernorm": _BEFORE_ATTENTION,
    "self_attention.linear_qkv": _BEFORE_ATTENTION,
    "self_attention.in_proj": _BEFORE_ATTENTION,
    "self_attention.q_layernorm": ("self_attn.q_norm", "self_attn.q_a_layernorm"),
    "self_attention.k_layernorm": ("self_attn.k_norm",),
    "self_attention.kv_layernorm": ("self_attn.kv_a_layernorm",),
    "self_attention.linear_q_up_proj": ("self_attn.q_a_layernorm",),
    "self_attention.linear_kv_up_proj": ("self_attn.kv_a_layernorm",),
    "self_attention.out_norm": ("linear_attn.norm",),
    "pre_mlp_layernorm": _BEFORE_MLP,
    "mlp.linear_fc1": _BEFORE_MLP,
}
# The other tensors of which every rank with the layer has all.
REPLICATED = {
    "mlp.router.weight": ("mlp.gate.weight", "block_sparse_moe.gate.weight"),
    "mlp.router.bias": ("mlp.gate.bias",),
    "mlp.router.expert_bias": ("mlp.gate.e_score_correction_bias", "mlp.gate.expert_bias", "mlp.expert_bias"),
    "mlp.shared_experts.gate_weight": ("mlp.shared_expert_gate.weight",),
}


class Stretch(NamedTuple):
    """Rows that are neighbours both in the checkpoint's tensor and in Megatron's."""

    row: int  # The first, in the checkpoint.
    position: int  # The same row when the ranks' shards are joined.
    length: int


def stretches(positions: torch.Tensor) -> list[Stretch]:
    """The fewest that cover one result of `row_positions`."""
    edges = [0, *(positions.diff().ne(1).nonzero().flatten() + 1).tolist(), len(positions)]
    return [Stretch(start, int(positions[start]), stop - start) for start, stop in itertools.pairwise(edges)]


def delta_tensors(linear: Linear) -> Iterator[tuple[torch.Tensor, str, list[Stretch] | None]]:
    """What a gated delta net splits by heads besides this input projection, with the checkpoint's names."""
    config = linear.config
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    sizes = keys, keys, config.linear_num_value_heads * config.linear_value_head_dim
    channels = torch.arange(sum(sizes), device="cpu").view(linear.ranks, -1)
    positions = torch.cat([part.flatten() for part in channels.split([size // linear.ranks for size in sizes], 1)])
    for path, tensor in linear.parent.named_parameters():
        if path in ("A_log", "dt_bias"):
            yield tensor, f"linear_attn.{path}", None
        elif path in ("conv1d.weight", "conv1d.bias"):
            yield tensor, f"linear_attn.{path}", stretches(positions)


def splits_inputs(linear: Linear) -> bool:
    """Whether tensor parallelism gives each rank some of the columns, and not some of the rows."""
    return linear.role in ("o", "down", "delta_out")


def spellings(linear: Linear) -> list[list[str]]:
    """Each way in which checkpoints name the projection's matrices within their layer."""
    role = "up" if linear.role == "gate_up" and not linear.config.gated_linear_unit else linear.role
    blocks = _BLOCKS["delta" if role.startswith("delta") else linear.block]
    return [[f"{block}.{leaf}.weight" for leaf in leaves] for block in blocks for leaves in _LEAVES[role]]


def whole_shape(linear: Linear) -> tuple[int, int]:
    """The shape of one matrix with all ranks' shards joined."""
    _, rows, cols = linear.local_shape()
    return (rows, cols * linear.ranks) if splits_inputs(linear) else (rows * linear.ranks, cols)


def row_positions(linear: Linear, count: int) -> list[torch.Tensor]:
    """For each of the `count` checkpoint matrices, where each of its rows is when the ranks' shards are joined."""
    config, rows = linear.config, torch.arange(whole_shape(linear)[0], device="cpu")
    if count == 1:
        return [rows]
    if linear.role == "gate_up":
        return [half.flatten() for half in rows.view(linear.ranks, 2, -1).unbind(1)]
    if linear.role == "qkv":
        heads = rows.view(config.num_query_groups, -1, config.kv_channels)
        query = heads[:, :-2]
        if getattr(config, "attention_output_gate", False):
            # A group has its queries and then its gates. A checkpoint has each head's gate behind its query.
            query = query.unflatten(1, (2, -1)).transpose(1, 2)
        return [query.flatten(), heads[:, -2].flatten(), heads[:, -1].flatten()]
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys, values = key_heads * config.linear_key_head_dim, value_heads * config.linear_value_head_dim
    sizes = [size // linear.ranks for size in (keys, keys, values, values, value_heads, value_heads)]
    q, k, v, z, b, a = (part.reshape(key_heads, -1) for part in rows.view(linear.ranks, -1).split(sizes, 1))
    if count == 2:
        return [torch.cat([q, k, v, z], 1).flatten(), torch.cat([b, a], 1).flatten()]
    return [torch.cat([q.flatten(), k.flatten(), v.flatten()]), z.flatten(), b.flatten(), a.flatten()]
