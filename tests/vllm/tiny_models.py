"""Small random checkpoints."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.sglang import tiny_models


def qwen3():
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64}
    config = transformers.Qwen3Config(**sizes, **tiny_models.HEADS, tie_word_embeddings=True)
    return transformers.Qwen3ForCausalLM(config)


def save(family, folders):
    for seed, folder in enumerate(folders):
        if family == "qwen3":
            _save_for_generation(tiny_models.build(qwen3, seed), folder)
        else:
            model = tiny_models.build(getattr(tiny_models, family), seed)
            if family == "qwen3_moe":  # TRT-LLM then leaves the routing to vLLM. Mixtral takes its other layout.
                model.config.norm_topk_prob = False
            model.save_pretrained(folder)


def _save_for_generation(model, folder):
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor += 1
    model.to(torch.float16).save_pretrained(folder)  # Triton's interpreter cannot compute in BF16.
    # As in Qwen3's small checkpoints, the tied head is stored too. vLLM then unties it.
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
