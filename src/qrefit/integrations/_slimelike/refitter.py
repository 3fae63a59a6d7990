"""A trainer rank's part in an update: its link to the engines, its QAT, and its agreement with the other ranks."""

import contextlib
import itertools
import logging
import os
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from qrefit._connect import connect
from qrefit._errors import QrefitError, SyncError
from qrefit._link import Link
from qrefit._link.report import SyncReport
from qrefit._qat import enable_qat
from qrefit._qat.megatron.internals import unwrapped
from qrefit._qat.switch import suspended
from qrefit._recipe import Recipe
from qrefit._weights.scales import OWNER
from qrefit.integrations._slimelike.framework import Framework, Pairs
from qrefit.integrations._slimelike.job import Job

T = TypeVar("T")

logger = logging.getLogger("qrefit.updater")


class Refitter:
    """Refits the engines from the framework's stream of whole tensors, which all ranks gather together.

    A *leader* is a rank that has a link. An engine that shares the trainer's GPUs is led by the rank on its first GPU,
    and any other by rank 0. Connecting and updating are collective calls, and if a leader fails, every rank raises.
    """

    def __init__(self, framework: Framework, args: Namespace, model: Sequence[torch.nn.Module]) -> None:
        self._framework, self._args, self._job, self._model = framework, args, Job.read(args), model
        self._link: Link | None = None
        self._scales: Any = None  # QAT's activation scales, once it is on.
        self._metrics: dict[str, float] = {}

    @property
    def is_leader(self) -> bool:
        return self._link is not None

    def connect(self, engines: Sequence[Any], first_gpus: Sequence[int]) -> None:
        """Before the first update, and whenever an engine has been replaced. Engines tell a link their own layouts."""
        placed = zip(engines, first_gpus, strict=True)
        led = [engine for engine, first_gpu in placed if self._leader(first_gpu) == dist.get_rank()]
        recipes = self._together(lambda: self._reconnect(led))
        if not recipes:
            raise SyncError("The job has no engine to refit. Check that its engines have started.")
        if self._job.qat and self._scales is None:
            self._together(lambda: self._enable_qat(recipes[0]))

    @torch.no_grad()
    def update(self, weights: Pairs, version: int) -> None:
        """One transaction in each engine. Their `weights` memory is awake, and the trainer's may be asleep."""
        scales = [] if self._scales is None else self._scales.renew(self._framework.host_group())
        stream = _Stream(itertools.chain(scales, weights))
        reports = self._together(lambda: self._sync(stream, version), stream)
        self._metrics = {
            "perf/qrefit_version": version,
            "perf/qrefit_sync_seconds": max(report.seconds for report in reports),
            "perf/qrefit_pause_seconds": max(report.pause_seconds for report in reports),
            "perf/qrefit_bytes": max(report.bytes_sent for report in reports),
        }

    def pop_metrics(self) -> dict[str, float]:
        """Those of the last update, once. The actor logs them with its next step."""
        metrics, self._metrics = self._metrics, {}
        return metrics

    def _leader(self, first_gpu: int) -> int:
        shares_gpus = self._args.colocate and first_gpu < dist.get_world_size()
        return first_gpu if shares_gpus and not self._job.split_roles else 0

    def _reconnect(self, engines: Sequence[Any]) -> Recipe | None:
        if self._link is not None:
            self._link.close()
            self._link = None
        if not engines:
            return None
        given = vars(self._args)
        key = given.get("sglang_admin_api_key") or given.get("sglang_api_key") or os.environ.get("QREFIT_API_KEY")
        recipe = Recipe._from_dict(self._job.recipe) if self._job.recipe else None
        self._link = connect([*map(self._framework.url, engines)], recipe, api_key=key, **self._job.link)
        return self._link.recipe

    def _sync(self, stream: Pairs, version: int) -> SyncReport | None:
        if self._link is None:
            return None
        try:
            report = self._link.sync(stream, version=version)
        finally:
            if self._args.colocate or self._args.offload_train:
                self._link._free_buffers()  # The KV cache is about to come back, or their pool is about to go.
        logger.info("%s", report)
        return report

    def _enable_qat(self, recipe: Recipe) -> None:
        """Only the engines know what their kernels do with activations. It reads no weight, so the model may sleep."""
        enable_qat(self._model, recipe, config=self._args.hf_checkpoint)
        self._scales = getattr(unwrapped(self._model[0]), OWNER)
        self._framework.surround_passes(self._during_pass)

    @contextlib.contextmanager
    def _during_pass(self, is_policy: bool) -> Iterator[None]:
        with contextlib.nullcontext() if is_policy else suspended(self._model):
            yield
        # Moves what QAT has observed to the host. At the next update its GPU memory may be unmapped.
        self._scales.restore(self._scales.state())

    def _together(self, work: Callable[[], T | None], stream: Pairs = ()) -> list[T]:
        """A collective call. Returns the results of the ranks that have one, or raises on all."""
        result, failure, message = None, None, None
        try:
            result = work()
        except Exception as error:
            failure = error
            message = str(error) if isinstance(error, QrefitError) else f"{type(error).__name__}: {error}"
        deque(stream, maxlen=0)  # Each item may be a collective call, so all ranks read them all.
        outcomes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, (result, message), group=self._framework.host_group())
        if failure is not None:
            raise failure
        for rank, (_, theirs) in enumerate(outcomes):
            if theirs is not None:
                raise SyncError(f"The update failed on rank {rank}. {theirs}")
        return [each for each, _ in outcomes if each is not None]


class _Stream(Iterator[tuple[str, torch.Tensor]]):
    """An iterator that a link cannot close, and that raises its own error again for the next reader.

    After such an error the other ranks may be waiting in the stream's next collective. Only raising ends the job.
    """

    def __init__(self, pairs: Pairs) -> None:
        self._pairs = iter(pairs)
        self._error: Exception | None = None

    def __next__(self) -> tuple[str, torch.Tensor]:
        if self._error is not None:
            raise self._error
        try:
            return next(self._pairs)
        except Exception as error:
            self._error = error
            raise
