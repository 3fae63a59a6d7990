"""The engine's side of a check: tokens that it sampled, and its log-probabilities in decoding and in prefill."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from qrefit._errors import QrefitError
from qrefit._recipe import Recipe
from qrefit._transaction.scores import TOP, Position
from qrefit._transport.wire import Message

STEPS = 32


@dataclass(frozen=True)
class Scored:
    """Positions of one sequence. Column 0 is the token that stands there, and the others are the likeliest."""

    tokens: torch.Tensor  # [positions, 1 + TOP]
    logprobs: torch.Tensor  # The same shape. NaN where the engine's is not finite.


@dataclass(frozen=True)
class Rollout:
    """What one engine made of the prompts. Each list has an item for each prompt."""

    engine: str
    version: int
    recipe: Recipe  # With what its kernels do to activations.
    weight_only: frozenset[str]  # An engine that names no kernels in its manifest names these formats instead.
    sequences: list[list[int]]  # The prompt, and the `STEPS` tokens that followed.
    decoding: list[Scored]  # Those last tokens.
    prefill: list[Scored]  # Every token but the first.


def roll_out(
    name: str, call: Callable[[Message], Message], recipe: Recipe, weight_only: frozenset[str], prompts: list[list[int]]
) -> Rollout:
    """`call` sends the engine a `score` message with these fields."""
    decoded = call({"prompts": prompts, "steps": STEPS})
    decoding = [_scored(name, positions, STEPS) for positions in decoded["scores"]]
    sequences = [prompt + each.tokens[:, 0].tolist() for prompt, each in zip(prompts, decoding, strict=True)]
    filled = call({"prompts": sequences, "steps": 0})
    if filled["version"] != decoded["version"]:
        raise QrefitError(f"{name} was refitted during the check. Check again once no other link syncs it.")
    prefill = [_scored(name, each, len(tokens) - 1) for each, tokens in zip(filled["scores"], sequences, strict=True)]
    return Rollout(name, decoded["version"], recipe, weight_only, sequences, decoding, prefill)


def _scored(name: str, positions: list[Position], expected: int) -> Scored:
    if len(positions) != expected or any(len(pairs) != 1 + TOP for pairs in positions):
        raise QrefitError(
            f"{name} scored {len(positions)} tokens where {expected} were asked for, or gave no alternatives. "
            f"Its context must hold a prompt and {STEPS + 1} more tokens: give shorter input_ids."
        )
    tokens = [[token for token, _ in pairs] for pairs in positions]
    logprobs = [[math.nan if value is None else value for _, value in pairs] for pairs in positions]
    return Scored(torch.tensor(tokens, device="cpu"), torch.tensor(logprobs, dtype=torch.float32, device="cpu"))
