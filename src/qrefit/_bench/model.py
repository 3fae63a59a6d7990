"""A random Qwen3-MoE of any size, and an embedded engine for it that needs no checkpoint."""

import gc
from dataclasses import dataclass
from typing import Any

import torch

from qrefit._manifest import Manifest
from qrefit._receiver import Blank, Receiver
from qrefit._recipe import Recipe
from qrefit._transaction import LocalEngine
from qrefit.engines._embedded.loader import EmbeddedDialect, Loader


@dataclass(frozen=True)
class Shape:
    """By default, the layers of Qwen3-30B-A3B."""

    layers: int = 24
    experts: int = 128
    width: int = 768
    hidden: int = 2048

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "dtype": "bfloat16",
            "vocab_size": 4096,
            "hidden_size": self.hidden,
            "intermediate_size": self.hidden,
            "moe_intermediate_size": self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.hidden // 64,
            "num_key_value_heads": max(self.hidden // 512, 1),
            "head_dim": 128,
            "num_experts": self.experts,
            "num_experts_per_tok": min(self.experts, 8),
            "norm_topk_prob": True,
            "max_position_embeddings": 512,
            "tie_word_embeddings": False,
            "eos_token_id": 2,
        }

    def weights(self, device: torch.device, *, stacked: bool) -> dict[str, torch.Tensor]:
        """In layer order. Experts are stacked as transformers holds them, or each in an allocation of its own."""
        shapes: dict[str, tuple[int, ...]] = {}
        for entry in Manifest.resolve(self.config(), Recipe()).entries:
            if not stacked or entry.role != "expert":
                shapes |= {entry.member_name(index): entry.shape for index in range(entry.count)}
            else:
                shapes[f"{entry.layer}.mlp.experts.gate_up_proj"] = (self.experts, 2 * self.width, self.hidden)
                shapes[f"{entry.layer}.mlp.experts.down_proj"] = (self.experts, self.hidden, self.width)
        # Drawn once and copied, since a CPU draws far more slowly than it quantizes.
        noise = torch.empty(max(self.width * 2 * self.hidden, 1 << 23) * 3, dtype=torch.bfloat16, device=device)
        noise.normal_(0, 0.02, generator=torch.Generator(device).manual_seed(0))
        weights = {name: noise.new_ones(shape) for name, shape in shapes.items()}
        matrices = (weight for weight in weights.values() if weight.ndim > 1)
        for number, piece in enumerate(
            piece for weight in matrices for piece in weight.view(-1).split(len(noise) // 2)
        ):
            start = number * 1009 % (len(noise) // 2)
            piece.copy_(noise[start : start + len(piece)])
        return weights

    def repeated(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """This many layers from a shallower model's `weights`, used over and over. It saves a benchmark's memory."""
        first = [name for name in weights if ".layers.0." in name]
        distinct = sum(".layers." in name for name in weights) // len(first)
        return weights | {
            name.replace(".0.", f".{layer}.", 1): weights[name.replace(".0.", f".{layer % distinct}.", 1)]
            for layer in range(distinct, self.layers)
            for name in first
        }

    def engine(self, recipe: Recipe, device: torch.device) -> LocalEngine:
        manifest = Manifest.resolve(self.config(), recipe)
        gc.collect()  # An earlier engine has cycles, and may be holding most of the device.
        loader = Loader(manifest, device)
        blank = Blank(loader.model)
        for module in loader.model.modules():
            loader.post_process(module)
        return LocalEngine(Receiver(loader, blank, manifest, EmbeddedDialect()), loaded=False)


def usual_recipe(format: str) -> Recipe:
    """FP8 formats for all projections, 4-bit formats for the experts alone."""
    return Recipe(linear=format if "fp8" in format else None, moe=format)
