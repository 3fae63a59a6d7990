"""Runs a check's tokens as ordinary requests, so that they take the kernels and CUDA graphs that rollouts take."""

import asyncio
import importlib
from typing import Any

from qrefit._errors import SyncError
from qrefit._transaction.scores import TOP, Position, Scores, position

# A server's defaults may come from the checkpoint's generation settings, so each one is named.
_PLAIN = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "ignore_eos": True}
_PLAIN |= {"frequency_penalty": 0.0, "presence_penalty": 0.0}


async def score(tokenizer: Any, prompts: list[list[int]], steps: int, lora: str | None = None) -> Scores:
    """`tokenizer` is SGLang's tokenizer manager."""
    return await asyncio.gather(*(_request(tokenizer, prompt, steps, lora) for prompt in prompts))


async def _request(tokenizer: Any, prompt: list[int], steps: int, lora: str | None) -> list[Position]:
    request = importlib.import_module("sglang.srt.managers.io_struct").GenerateReqInput(
        input_ids=list(prompt),
        sampling_params=_PLAIN | {"max_new_tokens": steps or 1},
        lora_path=lora,
        return_logprob=True,
        top_logprobs_num=TOP,
        logprob_start_len=-1 if steps else 0,
    )
    replies = [reply async for reply in tokenizer.generate_request(request, None)]
    info = replies[-1]["meta_info"]
    if info["finish_reason"]["type"] == "abort":
        raise SyncError(f"SGLang aborted a request of the check: {info['finish_reason'].get('message')}")
    side, first = ("output", 0) if steps else ("input", 1)
    rows = zip(info[f"{side}_token_logprobs"][first:], info[f"{side}_top_logprobs"][first:], strict=True)
    return [position((token, value) for value, token, _ in (own, *top)) for own, top in rows]
