"""The trainer's forward passes over the engines' tokens, and the table of what each side gave."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from qrefit._check.reference import Reference
from qrefit._check.rivals import rivals_of
from qrefit._check.rollout import STEPS, Rollout, Scored
from qrefit._check.subject import Subject
from qrefit._transaction.scores import TOP

_BATCH_TOKENS, _SOFTMAX_TOKENS = 2048, 256
# The sides that name their own likeliest tokens. In a prompt, which nothing decodes, DECODING repeats PREFILL.
PREFILL, DECODING, STAND_IN = range(3)


@dataclass(frozen=True)
class Table:
    """The positions of one engine's sequences. Values are `[positions, side, 1 + TOP]`, for the tokens in `tokens`."""

    tokens: torch.Tensor
    reported: torch.Tensor  # By the sides themselves.
    unchanged: torch.Tensor  # By the model as the trainer has it.
    plain: torch.Tensor  # By the model with the engine's weights.
    rivals: dict[str, torch.Tensor]
    decoded: torch.Tensor  # [positions]: whether the engine sampled it.
    contexts: list[tuple[int, ...]]  # For each position, the two tokens before it.
    unrelated: float  # About the distance of a model that has nothing in common with this one.


def tabulate(subject: Subject, reference: Reference, rollouts: Sequence[Rollout]) -> list[Table]:
    """Each pass takes the sequences of all engines, since a sharded model gathers its weights for every batch."""
    sequences = [sequence for rollout in rollouts for sequence in rollout.sequences]
    with reference.rounding():
        stand_in, spreads = zip(*map(_likeliest, _logits(subject, sequences)), strict=True)
    engines = [pair for rollout in rollouts for pair in zip(rollout.prefill, rollout.decoding, strict=True)]
    sides = [_side_by_side(*pair, own) for pair, own in zip(engines, stand_in, strict=True)]
    sizes = [sum(len(sequence) - 1 for sequence in rollout.sequences) for rollout in rollouts]

    def by_engine(rows: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return torch.cat(list(rows)).split(sizes)

    def run() -> Sequence[torch.Tensor]:
        rows = zip(_logits(subject, sequences), sides, strict=True)
        return by_engine([_at(logits, side.tokens) for logits, side in rows])

    unchanged, rivals = run(), {}
    with reference.plain():
        plain = run()
        for rival in rivals_of(subject.inner):
            with rival.applied():
                rivals[rival.description] = run()
    tokens, reported = by_engine([side.tokens for side in sides]), by_engine([side.logprobs for side in sides])
    tables, unrelated = [], float(torch.cat(spreads).median())
    for index, rollout in enumerate(rollouts):
        places = [(sequence, place) for sequence in rollout.sequences for place in range(1, len(sequence))]
        decoded = torch.tensor([place >= len(sequence) - STEPS for sequence, place in places], device="cpu")
        contexts = [tuple(sequence[max(place - 2, 0) : place]) for sequence, place in places]
        own = {description: values[index] for description, values in rivals.items()}
        values = tokens[index], reported[index], unchanged[index], plain[index]
        tables.append(Table(*values, own, decoded, contexts, unrelated))
    return tables


def _logits(subject: Subject, sequences: list[list[int]]) -> Iterator[torch.Tensor]:
    """For each sequence, `[length - 1, vocabulary]`. Padding is on the right, so it needs no mask."""
    width = max(map(len, sequences))
    padded = torch.tensor([tokens + tokens[-1:] * (width - len(tokens)) for tokens in sequences], device="cpu")
    batches = (subject.logits(batch) for batch in padded.split(max(_BATCH_TOKENS // width, 1)))
    for logits, tokens in zip(itertools.chain.from_iterable(batches), sequences, strict=True):
        yield logits[: len(tokens) - 1]


def _at(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The log-probabilities of these tokens. A float32 copy of all of a long prompt's logits could take 10 GB."""
    totals = torch.cat([rows.float().logsumexp(-1, keepdim=True) for rows in logits.split(_SOFTMAX_TOKENS)])
    return (logits.gather(-1, tokens.flatten(1).to(logits.device)).float() - totals).view(tokens.shape).cpu()


def _likeliest(logits: torch.Tensor) -> tuple[Scored, torch.Tensor]:
    """As an engine reports them, and how far they lie above the average token. Column 0 repeats the likeliest."""
    values, tokens = logits.topk(TOP)
    spread = values.float().mean(-1) - logits.mean(-1).float()
    tokens = torch.cat([tokens[:, :1], tokens], 1).cpu()
    return Scored(tokens, _at(logits, tokens)), spread.cpu()


def _side_by_side(prefill: Scored, decoding: Scored, stand_in: Scored) -> Scored:
    def stack(prefill: torch.Tensor, decoding: torch.Tensor, stand_in: torch.Tensor) -> torch.Tensor:
        return torch.stack([prefill, torch.cat([prefill[:-STEPS], decoding]), stand_in], 1)

    tokens = stack(prefill.tokens, decoding.tokens, stand_in.tokens)
    return Scored(tokens, stack(prefill.logprobs, decoding.logprobs, stand_in.logprobs))
