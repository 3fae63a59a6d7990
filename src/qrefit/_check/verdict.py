"""Decides whether each engine computes the trainer's model, and says why not."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from qrefit._check.passes import DECODING, PREFILL, STAND_IN, Table, tabulate
from qrefit._check.reference import Reference
from qrefit._check.rollout import Rollout
from qrefit._check.statistics import allowed_share, distance_and_bound, share_nearer
from qrefit._check.subject import Subject
from qrefit._errors import QrefitError
from qrefit._manifest import Manifest

_PHASES = {PREFILL: "prefill", DECODING: "decoding"}
_NAMED_ENGINES = 8
_BLIND_SHARE = 0.5


@dataclass(frozen=True)
class CheckReport:
    """The result of `Link.check`. With several engines, each figure is the worst one's.

    Attributes:
        k3: `qrefit.k3` between the model as it is and the engine, over the tokens that the engine sampled.
        distance: How far the engine's log-probabilities lie from the model's under the engine's weights, in nats.
        bound: The distance that rounding explains, for this model and recipe.
    """

    k3: float
    distance: float
    bound: float


class CheckFailed(QrefitError):
    """An engine does not compute the trainer's model. `report` has the figures, and `faults` says how."""

    report: CheckReport
    faults: str


@dataclass(frozen=True)
class _Finding:
    """One engine in one phase. `fault` is None if it passes."""

    phase: str
    distance: float
    bound: float
    fault: str | None


def judge(subject: Subject, manifest: Manifest, rollouts: Sequence[Rollout]) -> CheckReport:
    """Raises `CheckFailed` unless every engine passes, in prefill and in decoding."""
    for rollout in rollouts:
        _require_known_tokens(rollout, subject.vocabulary)
    tables: list[Table] = []
    for (recipe, weight_only), alike in itertools.groupby(rollouts, lambda each: (each.recipe, each.weight_only)):
        reference = Reference(subject.inner, manifest.with_recipe(recipe), weight_only, merges=not subject.lora)
        with subject.borrowed():
            tables += tabulate(subject, reference, list(alike))
        reference.warn()
    if not all(table.plain[:, STAND_IN].isfinite().all() for table in tables):
        raise QrefitError("The trainer's own logits hold NaN or infinity, so there is nothing to check against.")
    findings = [[_finding(table, side) for side in _PHASES] for table in tables]
    worst = max((each for own in findings for each in own), key=lambda each: each.distance / each.bound)
    report = CheckReport(max(map(_k3, tables)), worst.distance, worst.bound)
    lines = []
    for rollout, own in zip(rollouts, findings, strict=True):
        if failed := [each for each in own if each.fault]:
            lines.append(
                f"In {' and '.join(each.phase for each in failed)}, {rollout.engine} does not compute this model at "
                f"version {rollout.version}: {failed[0].fault}."
            )
    if not lines:
        _warn_if_blind(tables, findings)
        return report
    if others := len(lines[_NAMED_ENGINES:]):
        lines[_NAMED_ENGINES:] = [f"{others} more of the {len(rollouts)} engines fail."]
    error = CheckFailed(
        f"{' '.join(lines)} k3 is {report.k3:.3g}. If the model has changed since the last sync, sync it. If `verify` "
        "finds nothing, the engine loads or runs this model wrongly, or rounds what the recipe does not, such as its "
        "KV cache: do not train on its rollouts before you know which."
    )
    error.report, error.faults = report, " ".join(lines)
    raise error


def _warn_if_blind(tables: Sequence[Table], findings: Sequence[Sequence[_Finding]]) -> None:
    """In a deep model with random routers, one near tie leads to the next, and rounding alone changes everything."""
    for table, own in zip(tables, findings, strict=True):
        if (bound := min(each.bound for each in own)) > _BLIND_SHARE * table.unrelated:
            warnings.warn(
                f"The check can tell little of this model: rounding alone explains a distance of {bound:.3g}, and an "
                f"unrelated model would be about {table.unrelated:.3g} away. Try input_ids of real text.",
                stacklevel=4,
            )
            return


def _require_known_tokens(rollout: Rollout, vocabulary: int) -> None:
    if (largest := max(int(each.tokens.max()) for each in (*rollout.prefill, *rollout.decoding))) >= vocabulary:
        raise QrefitError(
            f"The model has {vocabulary} tokens, and {rollout.engine} predicts the token {largest}. "
            "Pass the model that the engine serves."
        )


def _k3(table: Table) -> float:
    gaps = (table.unchanged - table.reported)[table.decoded, DECODING, 0].double()
    return float((gaps.expm1() - gaps).mean().nan_to_num(torch.inf, torch.inf))


def _distinct(table: Table, side: int) -> list[int]:
    """The phase's positions, one for each context. A model that repeats itself repeats its rounding errors too."""
    counted = table.decoded.tolist() if side == DECODING else [True] * len(table.contexts)
    return list({context: place for place, context in enumerate(table.contexts) if counted[place]}.values())


def _finding(table: Table, side: int) -> _Finding:
    rows, phase = _distinct(table, side), _PHASES[side]

    def gaps(values: torch.Tensor, of: int) -> torch.Tensor:
        return (values - table.reported)[rows, of, 1:]

    def share(rival: torch.Tensor, of: int) -> float:
        return share_nearer(gaps(rival, of), gaps(table.plain, of), table.tokens[rows, of, 1:])

    distance, bound = distance_and_bound(gaps(table.plain, side), gaps(table.plain, STAND_IN))
    if not table.reported[:, side, 1:].isfinite().all():
        return _Finding(phase, torch.inf, bound, "its log-probabilities hold NaN or infinity")
    faults = []
    if distance > bound:
        faults.append(f"its log-probabilities are {distance:.3g} away, where rounding explains {bound:.3g}")
    shares = {description: share(rival, side) for description, rival in table.rivals.items()}
    for description in sorted(shares, key=shares.__getitem__, reverse=True):
        if shares[description] > allowed_share(share(table.rivals[description], STAND_IN), len(rows)):
            faults.append(f"at {shares[description]:.0%} of positions it is nearer to one with {description}")
            break
    return _Finding(phase, distance, bound, ", and ".join(faults) or None)
