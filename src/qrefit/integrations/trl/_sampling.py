"""What is asked of an engine for a rollout, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Sampling:
    """How completions are drawn.

    Attributes:
        top_k: 0 for no limit.
        stop_tokens: Each ends a completion, and is its last token.
        supports: Whether to return each token's support: the tokens that `top_k`, `top_p` and `min_p` left to draw
            from. Log-probabilities are then normalized over it, and otherwise over the vocabulary.
    """

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    stop_tokens: tuple[int, ...]
    supports: bool

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


@dataclass(frozen=True)
class Completion:
    """One prompt's continuation. Each list has an entry for each token, and log-probabilities are after temperature.

    Attributes:
        likeliest: The most likely tokens and their log-probabilities, if they were asked for.
    """

    tokens: list[int]
    logprobs: list[float]
    supports: list[list[int]] | None = None
    likeliest: list[list[tuple[int, float]]] | None = None


class Sampler(Protocol):
    def sample(self, prompts: Sequence[list[int]], sampling: Sampling, version: int) -> list[Completion]:
        """One completion for each prompt. Raises unless all come from that version of the weights."""


def other_version(engine: str, found: object, expected: int) -> str:
    return (
        f"{engine} sampled from version {found} of the weights, and the trainer has sent version {expected}. Something "
        "else has refitted or restarted it. Give this run an engine of its own, and resume from a checkpoint."
    )
