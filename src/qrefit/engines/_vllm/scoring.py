"""A check's tokens as ordinary requests, so that they take the kernels and CUDA graphs that rollouts take."""

from typing import Any

from qrefit._errors import SyncError
from qrefit._transaction.scores import TOP, Position, position


def sampling(logprobs_mode: str, steps: int) -> dict[str, Any]:
    """Keywords for `SamplingParams`, in an engine that has this `logprobs_mode`."""
    if logprobs_mode.endswith("logits"):
        raise SyncError(
            f"A check needs log-probabilities, and this engine has --logprobs-mode {logprobs_mode}. Leave it out."
        )
    wanted = {"max_tokens": steps, "logprobs": TOP} if steps else {"max_tokens": 1, "prompt_logprobs": TOP}
    return {"temperature": 1.0, "ignore_eos": True, "detokenize": False, **wanted}


def positions(output: Any, steps: int) -> list[Position]:
    """From a request's last `RequestOutput`."""
    sampled = output.outputs[0]
    if sampled.finish_reason == "abort":
        raise SyncError("vLLM aborted a request of the check.")
    if steps:
        tokens, rows = sampled.token_ids, sampled.logprobs
    else:
        tokens, rows = output.prompt_token_ids[1:], output.prompt_logprobs[1:]
    return [_position(token, row) for token, row in zip(tokens, rows, strict=True)]


def _position(token: int, row: dict[int, Any]) -> Position:
    """vLLM gives the likeliest tokens, and the one that stands there if it is not among them."""
    top = sorted(row, key=lambda each: -row[each].logprob)[:TOP]
    return position((each, row[each].logprob) for each in (token, *top))
