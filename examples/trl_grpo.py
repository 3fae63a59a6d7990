"""TRL's GRPOTrainer on sums, with quantized rollouts and QAT. docs/tutorial.md goes through it.

python examples/trl_grpo.py                                                  # an engine in this process; no GPU
python examples/trl_grpo.py --model MODEL --engine http://127.0.0.1:30000    # after `qrefit serve MODEL ...`
"""

import argparse
import os
import re

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig

import qrefit
from qrefit.integrations.trl import GRPOTrainer

RECIPE = qrefit.Recipe(linear="mxfp8", activations=False)  # For the embedded engine. A server has its own.


def sums() -> Dataset:
    system = {"role": "system", "content": "Be brief."}
    pairs = [(a, b) for a in range(10, 50) for b in range(2, 10)]
    rows = [{"prompt": [system, {"role": "user", "content": f"{a} + {b} ="}], "answer": a + b} for a, b in pairs]
    return Dataset.from_list(rows)


def reward(completions: list[list[dict[str, str]]], answer: list[int], **_: object) -> list[float]:
    """1 if the reply has the sum in it."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(str(expected) in found) for expected, found in zip(answer, numbers, strict=True)]


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs, **_) -> None:
        if "reward" in logs and state.is_world_process_zero:
            print(
                f"step {state.global_step}  version {logs['qrefit/version']:.0f}  reward {logs['reward']:.2f}  "
                f"k3 {logs['qrefit/k3']:.4f}  sent {logs['qrefit/bytes_sent'] / 1e6:.0f} MB",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", metavar="URL", help="an SGLang server that `qrefit serve` started")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--no-qat", action="store_true")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more")

    args = GRPOConfig(
        max_steps=options.steps,
        learning_rate=5e-6,
        per_device_train_batch_size=8,
        num_generations=4,
        temperature=0.7,
        max_completion_length=12,
        chat_template_kwargs={"enable_thinking": False},  # Twelve tokens leave no room for it.
        vllm_importance_sampling_mode="token_truncate",
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        options.model,
        reward_funcs=reward,
        args=args,
        train_dataset=sums(),
        callbacks=[Progress()],
        engine=options.engine or qrefit.EmbeddedEngine(options.model, RECIPE, device=args.device),
        qat=not options.no_qat,
        link_options={"api_key": os.environ.get("QREFIT_API_KEY")},
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()

    with trainer.link as link:
        differing = link.verify(trainer.model)
        if trainer.is_world_process_zero():
            print(f"The engine serves version {link.version}. {len(differing)} tensors differ from a cold load.")


if __name__ == "__main__":
    main()
