"""The one function of FlashAttention that TRL's asynchronous trainer calls, since that has no kernel for a CPU."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention


def flash_attn_varlen_func(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """Causal attention within each sequence, whose queries are its last positions."""
    outputs = []
    for rows, columns in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q, k, v = (
            each[slice(*span)].transpose(0, 1) for each, span in ((query, rows), (key, columns), (value, columns))
        )
        visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        outputs.append(scaled_dot_product_attention(q, k, v, visible, scale=softmax_scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)
