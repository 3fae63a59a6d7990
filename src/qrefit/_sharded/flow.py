"""One pass of all ranks through a plan."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from qrefit._manifest.entry import Entry
from qrefit._sender import Bucket
from qrefit._sharded.plan import Plan, Round
from qrefit._sharded.ranks import Halted, Ranks
from qrefit._sharded.workspace import Workspace


class Flow:
    """One pass of all ranks through a plan.

    It outlives its consumer: a rank whose engines have dropped out calls `finish`, so that the others' go on.
    """

    def __init__(
        self, ranks: Ranks, entries: Sequence[Entry], plan: Plan, workspace: Workspace, scales: Mapping[int, float]
    ) -> None:
        self._ranks, self._entries, self._scales = ranks, entries, scales
        self._pending = plan.buckets[::-1]
        self._workspace: Workspace | None = workspace
        self.halted: Halted | None = None
        # True while an exception would leave this rank out of step with the others.
        self.midway = False

    def buckets(self, buffers: Iterator[torch.Tensor]) -> Iterator[Bucket]:
        """It ends only when every rank has done all its work, so nothing is committed after a failure."""
        while self._pending:
            yield self._fill(next(buffers))
        self._end()

    def finish(self) -> None:
        """Does this rank's share of what is left, and keeps no bucket. A failure is left in `halted`."""
        try:
            while self._pending:
                self._step(None)
            self._end()
        except Halted:
            pass

    def _vote(self, wanted: bool) -> bool:
        try:
            return bool(self._ranks.vote(wanted)[0])
        except Halted as halted:
            self.halted = halted
            self._stop()
            raise

    def _stop(self) -> None:
        self._pending, self._workspace, self.midway = [], None, False

    def _end(self) -> None:
        if self._workspace is not None:
            self.midway = True
            with self._ranks.together():
                self._vote(False)
            self._stop()

    def _fill(self, buffer: torch.Tensor) -> Bucket:
        runs, _ = self._pending[-1]
        self._step(buffer)
        with self._ranks.guard():
            for place, _, count, offset in runs:
                if place in self._scales:
                    self._entries[place].views(buffer, offset, count)["input_scale"].fill_(self._scales[place])
            if buffer.is_cuda:
                torch.cuda.current_stream(buffer.device).synchronize()
        place, _, count, offset = runs[-1]
        return Bucket(buffer, list(runs), offset + self._entries[place].nbytes(count))

    def _step(self, buffer: torch.Tensor | None) -> None:
        self.midway = True
        with self._ranks.together():
            if not all(self._round(round, buffer) for round in self._pending.pop()[1]):
                self._stop()
        self.midway = False

    def _round(self, round: Round, buffer: torch.Tensor | None) -> bool:
        """Returns whether any rank still wants buckets."""
        ranks, workspace = self._ranks, self._workspace
        assert workspace is not None
        with ranks.guard():
            workspace.pack(round)
        ranks.exchange(workspace.memory, round.seams_out, round.seams_in)
        with ranks.guard():
            workspace.quantize(round)
        if not self._vote(buffer is not None):
            return False
        ranks.exchange(workspace.memory, round.sends, round.receives)
        if buffer is not None:
            with ranks.guard():
                for copy in round.copies:
                    copy.run(workspace.memory, buffer)
        return True
