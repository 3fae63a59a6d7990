"""Runs the engines' tokens through the trainer's model, and decides whether each engine computes that model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from qrefit._check.reference import Reference
from qrefit._check.rollout import STEPS, Rollout, Scored
from qrefit._check.subject import Subject
from qrefit._errors import QrefitError
from qrefit._manifest import Manifest
from qrefit._transaction.scores import TOP

_BATCH_TOKENS = 2048
# How many times the stand-in's distance an engine's may be.
MARGIN = 1.6
# A share of the engine's positions, and the larger share of the stand-in's that it is held to. The first pair sees a
# fault that every token meets, and the second one that few meet, as in a single expert. The gap is for the tokens that
# a near tie in a router sends to other experts, whose number is a matter of chance.
_SHARES = ((0.5, 0.6), (0.9, 0.995))


@dataclass(frozen=True)
class CheckReport:
    """The result of `Link.check`. With several engines, each figure is the worst one's.

    Attributes:
        k3: `qrefit.k3` between the model as it is and the engine, over the tokens that the engine sampled.
        distance: How far the engine's log-probabilities lie from the model's under the engine's weights, in nats.
        bound: The distance that rounding explains, for this model and recipe.
        tokens: How many positions were compared, in all engines together.
    """

    k3: float
    distance: float
    bound: float
    tokens: int


class CheckFailed(QrefitError):
    """An engine does not compute the trainer's model. `report` has the figures."""

    report: CheckReport


@dataclass(frozen=True)
class _Finding:
    engine: str
    phase: str
    distance: float
    bound: float


def judge(subject: Subject, manifest: Manifest, rollouts: Sequence[Rollout]) -> CheckReport:
    """Raises `CheckFailed` unless every engine is within its bound, in prefill and in decoding."""
    reference = Reference(subject.inner, manifest)
    findings: list[_Finding] = []
    k3s = []
    with subject.borrowed():
        for rollout in rollouts:
            _require_known_tokens(rollout, subject.vocabulary)
            k3s.append(_k3(subject, rollout))
            findings += _compare(subject, reference, rollout)
    reference.warn()
    findings.sort(key=lambda each: each.distance / each.bound, reverse=True)
    tokens = sum(len(each.tokens) for rollout in rollouts for each in (*rollout.prefill, *rollout.decoding))
    report = CheckReport(max(k3s), findings[0].distance, findings[0].bound, tokens)
    if failed := [each for each in findings if each.distance > each.bound]:
        error = CheckFailed(_explanation(failed, report))
        error.report = report
        raise error
    return report


def _require_known_tokens(rollout: Rollout, vocabulary: int) -> None:
    if (largest := max(int(each.tokens.max()) for each in (*rollout.prefill, *rollout.decoding))) >= vocabulary:
        raise QrefitError(
            f"{rollout.engine} predicts the token {largest}, and the model has only {vocabulary}. "
            "Pass the model that the engine serves."
        )


def _logprobs(subject: Subject, sequences: list[list[int]]) -> Iterator[torch.Tensor]:
    """For each sequence, `[length - 1, vocabulary]`. Padding is on the right, so it needs no mask."""
    width = max(map(len, sequences))
    padded = torch.tensor([tokens + tokens[-1:] * (width - len(tokens)) for tokens in sequences], device="cpu")
    lengths = iter(map(len, sequences))
    for batch in padded.split(max(_BATCH_TOKENS // width, 1)):
        for row in subject.logits(batch):
            logprobs = row[: next(lengths) - 1].float().log_softmax(-1)
            if logprobs.isnan().any():
                raise QrefitError(
                    "The trainer's own logits hold NaN or infinity, so there is nothing to check against."
                )
            yield logprobs


def _at(logprobs: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The model's values for the tokens of a sequence's last positions."""
    return logprobs[-len(tokens) :].gather(-1, tokens.to(logprobs.device)).cpu()


def _k3(subject: Subject, rollout: Rollout) -> float:
    rows = zip(_logprobs(subject, rollout.sequences), rollout.decoding, strict=True)
    d = torch.cat([(_at(ours, theirs.tokens) - theirs.logprobs)[:, 0] for ours, theirs in rows]).double()
    return float((d.expm1() - d).mean().nan_to_num(torch.inf, torch.inf))


def _likeliest(logprobs: torch.Tensor) -> Scored:
    """As an engine reports them. No token is sampled, so column 0 repeats the likeliest."""
    values, tokens = logprobs.topk(TOP)
    return Scored(torch.cat([tokens[:, :1], tokens], 1).cpu(), torch.cat([values[:, :1], values], 1).cpu())


def _distances(logprobs: torch.Tensor, scored: Scored) -> torch.Tensor:
    """For each position, the root mean square difference over its likeliest tokens."""
    return (_at(logprobs, scored.tokens) - scored.logprobs)[:, 1:].square().mean(-1).sqrt()


def _compare(subject: Subject, reference: Reference, rollout: Rollout) -> Iterator[_Finding]:
    with reference.rounding(rollout.rounds):
        stand_in = [_likeliest(logprobs) for logprobs in _logprobs(subject, rollout.sequences)]
    with reference.plain():
        sides = zip(_logprobs(subject, rollout.sequences), stand_in, rollout.prefill, rollout.decoding, strict=True)
        rows = [[_distances(logprobs, scored) for scored in others] for logprobs, *others in sides]
    expected, prefill, decoding = zip(*rows, strict=True)
    yield _finding(rollout, "prefill", torch.cat(prefill), torch.cat(expected))
    yield _finding(rollout, "decoding", torch.cat(decoding), torch.cat([each[-STEPS:] for each in expected]))


def _finding(rollout: Rollout, phase: str, found: torch.Tensor, expected: torch.Tensor) -> _Finding:
    """The share of positions that is furthest beyond its bound. One value that is not finite is enough to fail."""
    floor = torch.finfo(torch.float32).eps  # A model whose logits are all equal has no rounding to measure.
    pairs = [
        (float(found.quantile(share)) if found.isfinite().all() else torch.inf, float(expected.quantile(held_to)))
        for share, held_to in _SHARES
    ]
    distance, bound = max(((ours, MARGIN * theirs + floor) for ours, theirs in pairs), key=lambda p: p[0] / p[1])
    return _Finding(f"{rollout.engine} (version {rollout.version})", phase, distance, bound)


def _explanation(failed: list[_Finding], report: CheckReport) -> str:
    lines = []
    for engine in dict.fromkeys(each.engine for each in failed):
        own = [each for each in failed if each.engine == engine]
        lines.append(
            f"In {' and '.join(each.phase for each in own)}, {engine} does not compute this model: its "
            f"log-probabilities are {own[0].distance:.3g} away, and rounding explains {own[0].bound:.3g}."
        )
    return (
        f"{' '.join(lines)} k3 is {report.k3:.3g}. If the model has changed since the last sync, sync it. If `verify` "
        "finds nothing, the engine loads or runs this model wrongly, or rounds what the recipe does not, such as its "
        "KV cache: do not train on its rollouts before you know which."
    )
