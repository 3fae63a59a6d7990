"""What checkpoints call the matrices in a Megatron projection, and which of its rows each of them has."""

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
