"""Bytes for each sync on real optimizer steps: BF16 and quantized, whole and as a delta under one coder.

    python benchmarks/delta_bytes.py HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/delta_bytes.py ibm-granite/granite-3.1-1b-a400m-instruct --layers 2

AdamW trains float32 masters on Python's own documentation. Masters copied from BF16 start at the centres of their
rounding intervals and would take thousands of steps to spread out, so each is first moved to a random place in its
interval. The changed share is printed for the first and the last measured step, to show that it is steady.
"""

import argparse
import itertools
import json
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qrefit import Recipe
from qrefit._manifest import Manifest
from qrefit._plan.boxes import run_parts
from qrefit._sender import Sender
from qrefit._sender.image import SenderImage
from qrefit._transport import delta

BYTES = 64 << 20


class Follower:
    """Does what a delta link does, short of sending."""

    def __init__(self, model, format):
        self.manifest = Manifest.resolve(model, Recipe(linear=format, moe=format))
        self.sender = Sender(self.manifest)
        self.image = SenderImage(self.manifest.entries, self.sender.image_runs(BYTES), torch.device("cpu"))
        self.sent, self.changed, self.moved = [], [], []

    def global_scales(self):
        entries = self.manifest.entries
        parts = (run_parts(entries[run.entry], run, data) for runs, data in self.image.rounds for run in runs)
        return torch.cat([torch.zeros(0), *(each["global_scale"] for each in parts if "global_scale" in each)])

    def follow(self, model):
        before, buffer = self.global_scales(), torch.empty(self.sender.buffer_size(BYTES), dtype=torch.uint8)
        self.image.open()
        for bucket in self.sender.buckets(model, itertools.repeat(buffer), BYTES):
            self.image.take(bucket)
        self.image.seal("a step")
        if self.image.base is not None:
            rounds = [(len(each.data), self.image.changes(number)) for number, each in enumerate(self.image.rounds)]
            self.sent.append(sum(min(size, len(delta.encode(each))) if each else size for size, each in rounds))
            self.changed.append(sum(len(each.steps) if each else size for size, each in rounds) / self.image.nbytes)
            self.moved.append(int((before != self.global_scales()).sum()))


def load(name, layers):
    options = {"num_hidden_layers": layers} if layers else {}
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **options).float()
    for weight in model.parameters():
        moved = weight.data.view(torch.int32) + torch.randint_like(weight, -32767, 32768, dtype=torch.int32)
        weight.data = torch.where(weight.data == 0, 0, moved.view(torch.float32))
    return model


def measure(options, rate):
    torch.manual_seed(0)
    model = load(options.model, options.layers)
    tokens = AutoTokenizer.from_pretrained(options.model)("\n".join(topics.values())[:200_000], verbose=False).input_ids
    batches = torch.tensor(tokens[: len(tokens) // options.tokens * options.tokens]).view(-1, 2, options.tokens // 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0.01, fused=True)
    followers = {format: Follower(model, format) for format in (None, "fp8", "mxfp8", "mxfp4", "nvfp4")}
    for step, batch in enumerate(batches[torch.randperm(len(batches))][: options.warm_up + options.steps + 1]):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for follower in followers.values() if step >= options.warm_up else ():
            follower.follow(model)
    for format, each in followers.items():
        sent, full, bf16 = sum(each.sent) / len(each.sent), each.image.nbytes, followers[None].image.nbytes
        sizes = f"{full / 1e6:.1f} | {sent / 1e6:.2f} | {full / sent:.0f} | {bf16 / sent:.0f}"
        print(f"| {rate:g} | {format or 'bf16'} | {each.changed[0]:.3%}, {each.changed[-1]:.3%} | {sizes} |")
    moves = followers["nvfp4"]
    print(
        "NVFP4, each step's bytes and global scales that moved:",
        json.dumps([*zip(moves.sent, moves.moved, strict=True)]),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--rate", type=float, action="append")
    parser.add_argument("--tokens", type=int, default=64, help="in a batch")
    parser.add_argument("--warm-up", type=int, default=30, help="steps before the first that is measured")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    print(
        "| Rate | Format | Bytes changed | Full, MB | Delta, MB | Full / delta | Full BF16 / delta |\n"
        + "|---" * 7
        + "|"
    )
    for each_rate in arguments.rate or (1e-6, 1e-5):
        measure(arguments, each_rate)
