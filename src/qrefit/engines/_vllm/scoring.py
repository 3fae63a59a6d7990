"""Runs a check's tokens as ordinary requests, so that they take the kernels and CUDA graphs that rollouts take."""

import asyncio
import uuid
from typing import Any

from qrefit._errors import SyncError
from qrefit._transaction.scores import TOP, Position, Scores, position


async def score(engine: Any, prompts: list[list[int]], steps: int) -> Scores:
    """`engine` is vLLM's engine client."""
    if (mode := engine.model_config.logprobs_mode).endswith("logits"):
        raise SyncError(f"A check needs log-probabilities, and this server has --logprobs-mode {mode}. Leave it out.")
    return await asyncio.gather(*(_request(engine, prompt, steps) for prompt in prompts))


async def _request(engine: Any, prompt: list[int], steps: int) -> list[Position]:
    from vllm import SamplingParams

    wanted: dict[str, Any] = (
        {"max_tokens": steps, "logprobs": TOP} if steps else {"max_tokens": 1, "prompt_logprobs": TOP}
    )
    settings = SamplingParams(temperature=1.0, ignore_eos=True, detokenize=False, **wanted)
    outputs = [each async for each in engine.generate({"prompt_token_ids": list(prompt)}, settings, uuid.uuid4().hex)]
    sampled = outputs[-1].outputs[0]
    if sampled.finish_reason == "abort":
        raise SyncError("vLLM aborted a request of the check.")
    tokens, rows = (sampled.token_ids, sampled.logprobs) if steps else (prompt[1:], outputs[-1].prompt_logprobs[1:])
    return [_position(token, row) for token, row in zip(tokens, rows, strict=True)]


def _position(token: int, row: dict[int, Any]) -> Position:
    """vLLM gives the likeliest tokens, and the one that stands there if it is not among them."""
    top = sorted(row, key=lambda each: -row[each].logprob)[:TOP]
    return position((each, row[each].logprob) for each in (token, *top))
