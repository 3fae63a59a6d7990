"""The message `score`, with which a check has an engine run tokens, and the shape of its reply."""

import math
from collections.abc import Iterable
from typing import Any

# How many of the likeliest tokens a position reports. vLLM allows 20 by default.
TOP = 16
MAX_PROMPTS, MAX_TOKENS, MAX_STEPS = 64, 16384, 64

# `[token, log-probability]` pairs: the token that stands there, and then the `TOP` likeliest.
Position = list[tuple[int, float | None]]
# For each prompt: the positions of its `steps` sampled tokens, or, with no steps, of its own tokens after the first.
Scores = list[list[Position]]


def position(pairs: Iterable[tuple[int, float | None]]) -> Position:
    """JSON has no NaN or infinity, so those become None."""
    return [(token, value if value is not None and math.isfinite(value) else None) for token, value in pairs]


def are_prompts(value: Any) -> bool:
    """Lists of token ids. There is room for the tokens that an earlier message had the engine add."""
    if not isinstance(value, list) or not 0 < len(value) <= MAX_PROMPTS:
        return False
    if not all(isinstance(prompt, list) and prompt for prompt in value):
        return False
    fits = sum(map(len, value)) <= MAX_TOKENS + MAX_STEPS * len(value)
    return fits and all(type(token) is int and token >= 0 for prompt in value for token in prompt)
