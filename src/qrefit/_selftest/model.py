"""A random model, by default a tiny Qwen3-MoE, and the arguments that keep its engine small."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from transformers.utils.logging import disable_progress_bar

from qrefit._manifest.architecture import compute_dtype, meta_model
from qrefit.engines.sglang._target import TESTED, is_old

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


def random_model(config: Mapping[str, Any], seed: int) -> Any:
    """Another seed changes every tensor, and the experts' magnitude too, so that a stale scale shows in the output."""
    template = meta_model(config)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = type(template)._from_config(template.config, dtype=compute_dtype(config))
        embedding = model.get_input_embeddings().weight
        for name, tensor in model.state_dict(keep_vars=True).items():
            if not tensor.is_floating_point():
                continue
            if tensor.ndim < 2:  # A norm starts at one or at zero, depending on how the family applies it.
                tensor += torch.randn(tensor.shape) / 10
            elif tensor is embedding and not model.config.get_text_config().tie_word_embeddings:
                tensor.normal_(std=0.25)
            else:
                tensor.normal_(std=(1 + seed / 2 if ".experts." in name else 1) / tensor.shape[-1] ** 0.5)
    return model.eval()


def write_model(config: Mapping[str, Any], folder: Path, seed: int) -> None:
    """`config.json` stays as it is given: engines read fields that transformers does not write."""
    disable_progress_bar()
    random_model(config, seed).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(dict(config)))


def small_engine(*, cpu: bool, version: str = TESTED[0]) -> dict[str, Any]:
    """On a GPU, decoding replays a CUDA graph, and many such engines fit side by side."""
    old = Version(version).release < (0, 5, 14)  # Its arguments for graphs have other names.
    flags: dict[str, Any] = {"skip_tokenizer_init": True, "sampling_backend": "pytorch", "grammar_backend": "none"}
    flags |= {"max_total_tokens": 2048, "max_running_requests": 4, "max_mamba_cache_size": 32}
    # There is no image processor.
    flags |= {"enable_multimodal": False} if is_old(version) else {"disable_multimodal": True}
    if cpu:
        flags["disable_hybrid_swa_memory"] = True  # The CPU's attention reads past a sliding window's own pool.
        graphs = ["disable_cuda_graph"] if old else ["disable_decode_cuda_graph", "disable_prefill_cuda_graph"]
        flags |= {"device": "cpu", "attention_backend": "torch_native", "disable_overlap_schedule": True}
        return flags | dict.fromkeys(graphs, True)
    flags |= {"attention_backend": "triton", "mem_fraction_static": 0.5}
    if old:
        return flags | {"cuda_graph_bs": [4], "disable_piecewise_cuda_graph": True}
    return flags | {"cuda_graph_bs_decode": [4], "disable_prefill_cuda_graph": True}
