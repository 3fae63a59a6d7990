"""A tiny random Qwen3-MoE, and the arguments that keep its engine small."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from qrefit._manifest import Manifest
from qrefit._recipe import Recipe

CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 8,
    "num_experts_per_tok": 8,  # All of them: at a near tie in the router, rounding would pick other experts.
    "norm_topk_prob": True,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}


def write_model(folder: Path, seed: int) -> None:
    """Another seed changes every tensor, and the experts' magnitude too, so that a stale scale shows in the output."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for entry in Manifest.resolve(CONFIG, Recipe()).entries:
        for index in range(entry.count):
            noise = torch.randn(entry.shape, generator=generator)
            if noise.ndim == 1:
                noise = 1 + noise / 10
            elif "embed_tokens" in entry.name:
                noise /= 4
            else:
                noise *= (1 + seed / 2 if entry.role == "expert" else 1) / entry.shape[1] ** 0.5
            tensors[entry.member_name(index)] = noise.bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))


def small_engine(*, old: bool, cpu: bool) -> dict[str, Any]:
    """On a GPU, decoding replays a CUDA graph, and many such engines fit side by side."""
    flags: dict[str, Any] = {"skip_tokenizer_init": True, "sampling_backend": "pytorch", "grammar_backend": "none"}
    flags |= {"max_total_tokens": 2048, "max_running_requests": 4}
    if cpu:
        graphs = ["disable_cuda_graph"] if old else ["disable_decode_cuda_graph", "disable_prefill_cuda_graph"]
        flags |= {"device": "cpu", "attention_backend": "torch_native", "disable_overlap_schedule": True}
        return flags | dict.fromkeys(graphs, True)
    flags |= {"attention_backend": "triton", "mem_fraction_static": 0.5}
    if old:
        return flags | {"cuda_graph_bs": [4], "disable_piecewise_cuda_graph": True}
    return flags | {"cuda_graph_bs_decode": [4], "disable_prefill_cuda_graph": True}
