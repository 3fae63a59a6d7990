"""Trains a small Qwen3-MoE on the bytes of Python's standard library, for hosts that have no pretrained MoE.

    python benchmarks/mismatch_model.py FOLDER

Random weights predict every token alike, which hides mismatch. FOLDER also gets prompts.jsonl, from held-out files.
"""

import argparse
import json
import math
import sysconfig
import time
from pathlib import Path

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 512,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "num_experts": 8,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 512,
    "router_aux_loss_coef": 0.01,
}
LENGTH, PROMPT_LENGTH, PROMPTS = 256, 32, 2048


def corpus() -> tuple[torch.Tensor, torch.Tensor]:
    """Training and held-out bytes. Every twentieth file is held out."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "dist-packages", "test", "tests", "encodings"}
    files = [file for file in sorted(root.rglob("*.py")) if not skipped & set(file.relative_to(root).parts)]
    parts = bytearray(), bytearray()
    for index, file in enumerate(files):
        parts[index % 20 == 19].extend(file.read_bytes())
    return torch.frombuffer(parts[0], dtype=torch.uint8), torch.frombuffer(parts[1], dtype=torch.uint8)


def windows(text: torch.Tensor, count: int, length: int) -> torch.Tensor:
    starts = torch.randint(len(text) - length, (count, 1), device=text.device)
    return text[starts + torch.arange(length, device=text.device)].long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text, held_out = (part.to(device) for part in corpus())
    # The weights that compute are BF16, which the grouped matrix kernel needs, beside float32 masters.
    model = Qwen3MoeForCausalLM._from_config(
        Qwen3MoeConfig(num_hidden_layers=options.layers, **SHAPE), dtype=torch.bfloat16
    )
    weights = list(model.to(device).parameters())
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    steps, started = 0, math.inf
    while (done := max(time.monotonic() - started, 0) / options.seconds) < 1:
        optimizer.param_groups[0]["lr"] = 2e-3 * min((steps + 1) / 40, 1, 2 * (1 - done))
        ids = windows(text, options.batch, LENGTH)
        loss = model(ids, labels=ids, use_cache=False, output_router_logits=True).loss
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights), strict=True):
            master.grad = gradient.float()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        steps += 1
        started = min(started, time.monotonic())  # The first step loads kernels, and does not count.

    with torch.no_grad():
        ids = windows(held_out, options.batch, LENGTH)
        output = model.eval()(ids, labels=ids, use_cache=False)
    model.save_pretrained(options.folder, max_shard_size="15MB")
    prompts = windows(held_out, PROMPTS, PROMPT_LENGTH).tolist()
    (options.folder / "prompts.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in prompts))
    confidence = output.logits.float().softmax(-1).amax(-1).mean()
    print(
        f"{sum(map(torch.numel, weights)):,} parameters, {steps} steps of {options.batch * LENGTH:,} bytes, on "
        f"{len(text):,} bytes. Held out: {output.loss:.3f} nats a byte; the likeliest byte gets {confidence:.0%}."
    )


if __name__ == "__main__":
    main()
