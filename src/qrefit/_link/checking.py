"""`Link.check`: has every engine run the same tokens, and judges them against the trainer's model."""

from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial

from qrefit._check import CheckFailed, CheckReport, Rollout, Subject, judge, roll_out
from qrefit._errors import SyncError
from qrefit._link.replica import Replica, result_of
from qrefit._manifest import Manifest
from qrefit._sharded.ranks import Ranks
from qrefit._transaction.messages import MAX_LEASE_SECONDS, Score
from qrefit._transport.threads import in_background
from qrefit._transport.wire import Message

# A check's requests queue behind the rollouts, and an engine's first may compile kernels.
_SCORE_LEASES = 10


def _roll_out(replicas: Sequence[Replica], subject: Subject, seconds: float) -> list[Rollout]:
    def on(replica: Replica) -> Rollout:
        def score(fields: Message) -> Message:
            return replica.call(Score(seconds=seconds, lora=subject.lora, **fields))

        name = replica.endpoint.name
        if replicas[1:]:
            name = f"engine {replicas.index(replica)} ({name})"
        try:
            return roll_out(name, score, replica.manifest.served_recipe, replica.weight_only, subject.prompts)
        except SyncError as error:
            raise SyncError(f"The check did not run on {name}: {error}") from None

    # Servers run side by side. An engine in this process keeps the caller's thread, and so its GPU.
    servers = [each for each in replicas if isinstance(each.engine, str)]
    remote = {each: in_background("qrefit-check", partial(on, each)) for each in servers}
    try:
        return [result_of(remote[each]) if each in remote else on(each) for each in replicas]
    except Exception:
        wait(remote.values())  # Or else their heartbeats would stand in for those of the link's next call.
        raise


def check_engines(
    subject: Subject, manifest: Manifest, ranks: Ranks, replicas: Sequence[Replica], lease: float
) -> CheckReport:
    """A collective call. All ranks run the tokens of all engines, since they run as one model."""
    own = []
    with ranks.guard(), ranks.away():
        own = _roll_out(replicas, subject, min(_SCORE_LEASES * lease, MAX_LEASE_SECONDS))
    ranks.meet()
    if ranks.group is not None:
        own = [replace(each, engine=f"{each.engine} of {ranks.name([ranks.rank])}") for each in own]
    rollouts = [rollout for each in ranks.agree(own) for rollout in each]
    verdict: CheckReport | CheckFailed
    with ranks.in_step() as subject.before_pass:
        try:
            verdict = judge(subject, manifest, rollouts)
        except CheckFailed as failure:
            verdict = failure
    verdicts = ranks.agree(verdict)
    for each in verdicts:
        if isinstance(each, CheckFailed):
            raise each
    report: CheckReport = verdicts[0]
    return report
