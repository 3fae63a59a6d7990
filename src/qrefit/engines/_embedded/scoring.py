"""Runs a check's tokens through the embedded engine's model: in one pass, or a token at a time with a cache."""

import itertools
from typing import Any

import torch

from qrefit._transaction.scores import TOP, Position, Scores, position

_BATCH = 8
# The checkpoint's own generation settings would change what is sampled, or end it early.
_PLAIN = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "eos_token_id": None, "pad_token_id": 0}


def score(engine: Any, prompts: list[list[int]], steps: int) -> Scores:
    """`engine` is an `EmbeddedEngine`. Prompts of one length run together, so that nothing is padded."""
    generator = torch.Generator().manual_seed(0)  # The trainer's own random numbers are left alone.
    scores: Scores = []
    for _, alike in itertools.groupby(prompts, len):
        for batch in torch.tensor(list(alike)).split(_BATCH):
            tokens, logits = _decode(engine, batch, steps, generator) if steps else _prefill(engine, batch)
            scores += [_positions(*row) for row in zip(tokens, logits, strict=True)]
    return scores


def _prefill(engine: Any, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    ids, _ = engine._inputs(batch, None)
    with engine._request():
        return ids[:, 1:], engine._model(input_ids=ids, use_cache=False).logits[:, :-1]


def _decode(
    engine: Any, batch: torch.Tensor, steps: int, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    def draw(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The largest logit, after Gumbel noise, is a sample."""
        return logits - torch.empty(logits.shape).exponential_(generator=generator).log().to(logits.device)

    options = {"max_new_tokens": steps, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    output = engine.generate(batch, logits_processor=[draw], **options, **_PLAIN)
    return output.sequences[:, -steps:], torch.stack(output.logits, 1)


def _positions(tokens: torch.Tensor, logits: torch.Tensor) -> list[Position]:
    logprobs = logits.float().log_softmax(-1)
    chosen = torch.cat([tokens[:, None], logprobs.topk(TOP).indices], 1)
    rows = zip(chosen.tolist(), logprobs.gather(-1, chosen).tolist(), strict=True)
    return [position(zip(*row, strict=True)) for row in rows]
