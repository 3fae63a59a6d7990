"""How long whole syncs take, and how that grows with the model."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from qrefit._bench.model import Shape, usual_recipe
from qrefit._connect import connect
from qrefit._link import Link

# A training step lies between two syncs. Without a rest, the driver is still clearing the last one's rollback copy.
REST_SECONDS = 0.1


@dataclass(frozen=True)
class SyncResult:
    """The median sync of several, after a first one that also learns the engine's layouts."""

    first_seconds: float
    seconds: float
    spread: tuple[float, float]
    pause_seconds: float
    bytes_sent: int
    phases: dict[str, float]
    rollback: str | None


def measure_sync(link: Link, weights: Any, repeats: int = 9) -> SyncResult:
    first = link.sync(weights)
    link.sync(weights)  # An engine that started blocked keeps its first rollback copy only now.
    reports = []
    for _ in range(repeats):
        time.sleep(REST_SECONDS)
        reports.append(link.sync(weights))
    reports.sort(key=lambda report: report.seconds)
    seconds = [report.seconds for report in reports]
    median = reports[seconds.index(statistics.median_low(seconds))]
    spread = seconds[0], seconds[-1]
    return SyncResult(
        first.seconds, median.seconds, spread, median.pause_seconds, median.bytes_sent, median.phases, median.rollback
    )


def measure_embedded(shape: Shape, format: str, device: torch.device, *, stacked: bool = False) -> SyncResult:
    with connect(shape.engine(usual_recipe(format), device)) as link:
        return measure_sync(link, shape.weights(device, stacked=stacked))


def base_shape(device: torch.device) -> Shape:
    return Shape(layers=2) if device.type == "cuda" else Shape(layers=1, width=256, hidden=1024)


def measure_growth(device: torch.device, format: str = "fp8") -> Iterator[tuple[Shape, SyncResult]]:
    """The same bytes in 16 times as many experts, and ten times the layers. Experts are separate tensors."""
    many = base_shape(device)
    few = replace(many, experts=many.experts // 16, width=many.width * 16)
    for shape in (few, many, replace(many, layers=many.layers * 10)):
        yield shape, measure_embedded(shape, format, device)
