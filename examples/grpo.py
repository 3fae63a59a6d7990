"""GRPO on SmolLM2-135M-Instruct, with quantized rollouts, QAT, and a sync after every step.

python examples/grpo.py --plot grpo.png       # BF16, then FP4, then FP4 with QAT
python examples/grpo.py --runs fp4-qat
"""

import argparse
import random
import re
import time
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qrefit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FP4 = qrefit.Recipe(linear="mxfp4", activations=False)  # Weight-only, as Marlin runs it on Hopper.
RUNS = {"bf16": (qrefit.Recipe(), False), "fp4": (FP4, False), "fp4-qat": (FP4, True)}
QUESTIONS, GROUP, NEW_TOKENS = 6, 8, 3
PLAIN_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
MAX_IMPORTANCE = 2.0


def reward(answer: str, expected: int) -> float:
    """1 if the first number in the answer is the right one."""
    number = re.search(r"\d+", answer, re.ASCII)
    return float(number is not None and int(number[0]) == expected)


def train(recipe: qrefit.Recipe, qat: bool, steps: int, seed: int) -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward and k3."""
    torch.manual_seed(seed)
    questions = random.Random(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    engine = qrefit.EmbeddedEngine(MODEL, recipe)
    # The master weights are float32, since a step is too small for BF16 to hold.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    if qat:
        qrefit.enable_qat(model, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0, fused=True)

    with qrefit.connect(engine, recipe) as link:
        link.check(model)  # Raises unless the engine computes this model, before any step is spent on its rollouts.
        for _ in range(steps):
            pairs = [(questions.randint(10, 49), questions.randint(2, 9)) for _ in range(QUESTIONS)]
            pairs = [pair for pair in pairs for _ in range(GROUP)]
            prompts = tokenizer([f"So {a} + {b} =" for a, b in pairs], return_tensors="pt").input_ids
            rollout = engine.generate(
                prompts, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True, **PLAIN_SAMPLING
            )
            tokens = rollout.sequences[:, -NEW_TOKENS:]
            sampled = logprobs_of(tokens, torch.stack(rollout.logits, 1))

            answers = zip(tokenizer.batch_decode(tokens), pairs, strict=True)
            rewards = torch.tensor([reward(answer, a + b) for answer, (a, b) in answers], device=device)
            groups = rewards.view(QUESTIONS, GROUP)
            advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)

            with torch.autocast(device, torch.bfloat16):
                logits = model(rollout.sequences[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits
            logprobs = logprobs_of(tokens, logits)
            # With one update a batch, PPO's own ratio is 1. This one corrects for the rollout's other policy.
            importance = (logprobs.detach() - sampled).exp().clamp(max=MAX_IMPORTANCE)
            (-importance * advantages.view(-1, 1) * logprobs).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

            link.sync(model)
            yield rewards.mean().item(), qrefit.k3(logprobs, sampled)


def logprobs_of(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def plot(curves: dict[str, list[tuple[float, float]]], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, curve in curves.items():
        for axes, values in zip((left, right), zip(*curve, strict=True), strict=True):
            axes.plot(range(1, len(curve) + 1), values, label=name)
    left.set(xlabel="step", ylabel="mean reward", ylim=(0, 1.02))
    right.set(xlabel="step", ylabel="k3", yscale="log")
    left.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", metavar="FILE", help="needs matplotlib")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more")
    curves: dict[str, list[tuple[float, float]]] = {}
    for name in options.runs:
        curves[name], started = [], time.perf_counter()
        for step, (mean_reward, k3) in enumerate(train(*RUNS[name], options.steps, options.seed), 1):
            seconds, started = time.perf_counter() - started, time.perf_counter()  # The first step's include loading.
            print(f"{name:8} step {step:3}  reward {mean_reward:.3f}  k3 {k3:.5f}  {seconds:.2f} s", flush=True)
            curves[name].append((mean_reward, k3))
        if options.plot:
            plot(curves, options.plot)


if __name__ == "__main__":
    main()
