"""Compares what a refitted engine showed with what cold loads showed, and with transformers."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qrefit._manifest.choice import summary

# Some kernels add in no fixed order: NVFP4 on Marlin varies by 0.03 between runs of one engine.
TOLERANCE = 0.1
# The C library keeps freed memory: a CPU engine swings by 70 MiB from sync to sync.
SLACK = {"device_bytes": 0, "rss_bytes": 128 << 20, "open_files": 0}

# What the CUTLASS back ends allocate beside the weights and fill in at each forward pass.
SCRATCH = re.compile(
    r"\.(cutlass_moe_params|quant_method)\.(\w+_ptrs?|\w+_offsets|problem_sizes\d|layout_sf[ab]|workspace)$"
    r"|\.prefill_backend\._workspace_buffer$"  # Of vLLM's latent attention.
    r"|weight_shape$"  # No sync fills it, and no kernel reads it.
)

State = Mapping[str, Any]


@dataclass(frozen=True)
class Check:
    """One line of the self-test's result."""

    name: str
    passed: bool
    detail: str


def judge(live: Mapping[str, Any], cold_a: State, cold_b: State, syncs: int, *, routed: bool = False) -> list[Check]:
    """In a `routed` model a token may go to other experts at a near tie, so a tenth of the logprobs may differ."""
    apart = not same_bytes("", cold_a, cold_b).passed and not same_logprobs("", cold_a, cold_b).passed
    checks = [Check("A and B differ", apart, "in live bytes and in logprobs, when loaded cold")]
    stages = [("start on A", cold_a), ("refit to B", cold_b), ("refit to A", cold_a)]
    stages += [(f"{syncs} more syncs", cold_a)] if syncs else []
    first = live["states"][0]
    for index, ((stage, cold), state) in enumerate(zip(stages, live["states"], strict=True)):
        checks += [same_bytes(stage, state, cold), same_logprobs(stage, state, cold, routed)]
        if state is not first:
            checks.append(same_addresses(stage, state, first))
        if index < len(live["checks"]):
            checks.append(same_model(stage, live["checks"][index]))
    return checks + (list(flat_usage(stages[-1][0], *live["usage"])) if syncs else [])


def _tensors(state: State) -> list[dict[str, Any]]:
    return [{name: facts for name, facts in rank.items() if not SCRATCH.search(name)} for rank in state["census"]]


def _compare(name: str, state: State, other: State, column: int, same: str, differ: str) -> Check:
    ranks = list(zip(_tensors(state), _tensors(other), strict=True))
    names = {
        name: None
        for ours, theirs in ranks
        for name in ours | theirs
        if name not in ours or name not in theirs or ours[name][column] != theirs[name][column]
    }
    count = sum(len(ours) for ours, _ in ranks)
    if names:
        return Check(name, False, f"{len(names)} tensors {differ}: {summary(names)}")
    return Check(name, count > 0, f"{count} tensors {same}")


def same_bytes(stage: str, state: State, cold: State) -> Check:
    return _compare(f"{stage}: live bytes", state, cold, 1, "equal a cold load's", "differ from a cold load's")


def same_addresses(stage: str, state: State, first: State) -> Check:
    return _compare(f"{stage}: addresses", state, first, 0, "are where they were", "moved")


def same_model(stage: str, check: Mapping[str, Any]) -> Check:
    detail = f"k3 {check['k3']:.2g}, {check['distance']:.2g} away where rounding explains {check['bound']:.2g}"
    return Check(f"{stage}: transformers", check["fault"] is None, check["fault"] or detail)


def same_logprobs(stage: str, state: State, cold: State, routed: bool = False) -> Check:
    """Greedy decodes may part at a near tie. They are compared up to there, and at least a quarter must agree."""
    errors, agreed, total = [], 0, 0
    for ours, theirs in zip(state["decoded"], cold["decoded"], strict=True):
        total += len(theirs)
        for (logprob, token), (cold_logprob, cold_token) in zip(ours, theirs, strict=False):
            error = math.nan if logprob is None or cold_logprob is None else abs(logprob - cold_logprob)
            errors.append(error if math.isfinite(error) else math.inf)
            if token != cold_token:
                break
            agreed += 1
    largest = max(errors, default=math.inf)
    if routed and math.isfinite(largest):
        largest = sorted(errors)[len(errors) * 9 // 10]
    detail = f"{agreed} of {total} tokens agree, logprobs within {largest:.4f}"
    return Check(f"{stage}: decoding", largest <= TOLERANCE and 4 * agreed >= total, detail)


def flat_usage(stage: str, before: Sequence[Mapping[str, int]], after: Sequence[Mapping[str, int]]) -> Iterator[Check]:
    holders = [*(f"rank {rank}" for rank in range(len(before) - 1)), "trainer"]
    for key, slack in SLACK.items():
        growth = [late[key] - early[key] for early, late in zip(before, after, strict=True)]
        detail = ", ".join(f"{holder} {change:+,}" for holder, change in zip(holders, growth, strict=True))
        yield Check(f"{stage}: {key.replace('_', ' ')}", max(growth) <= slack, detail)
