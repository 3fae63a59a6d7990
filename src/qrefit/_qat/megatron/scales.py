"""NVFP4 activation scales of a Megatron model. A link with a group reads them; a bridge's stream needs `renew`."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from qrefit._errors import QrefitError
from qrefit._qat.scales import InputScales, Site
from qrefit._weights.scales import STATE_KEY, Exponents, ScaleState


class BridgedScales(InputScales):
    """The sites on this rank. They are in no `state_dict`, since Megatron's checkpoints refuse unknown keys."""

    def __init__(self, sites: Sequence[Site], layers: Collection[int], total: int, needed: bool) -> None:
        super().__init__(sites)
        self._layers, self._total, self._needed = set(layers), total, needed

    def renew(self, group: Any = None) -> list[tuple[str, torch.Tensor]]:
        """Agrees on new scales with all ranks of `group`, computes with them from now on, and returns the pairs that
        must lead the stream of weights. A collective call, unless the recipe has no NVFP4 activations."""
        if not self._needed:
            return []
        state = self.state()
        reports: list[Any] = [(self._layers, self._total, state)]
        if dist.is_initialized():
            own, reports = reports[0], [None] * dist.get_world_size(group)
            dist.all_gather_object(reports, own, group)
        covered, total = set().union(*(layers for layers, _, _ in reports)), max(total for _, total, _ in reports)
        if len(covered) < total:
            raise QrefitError(
                f"These ranks have activation scales for {len(covered)} of {total} layers. Give enable_qat all of a "
                "rank's chunks in one call, and use a group that spans the pipeline."
            )
        in_use = _largest([state.in_use for _, _, state in reports])
        proposed = _largest([state.proposed for _, _, state in reports])
        exponents = {name: in_use[name] if new is None else new for name, new in proposed.items()}
        self.adopt(exponents)
        return [(STATE_KEY, ScaleState(exponents, dict.fromkeys(exponents), synced=True).to_tensor())]


def _largest(reports: Sequence[Exponents]) -> Exponents:
    known: dict[str, list[int]] = {}
    for report in reports:
        for name, exponent in report.items():
            known.setdefault(name, []).extend([] if exponent is None else [exponent])
    return {name: max(values, default=None) for name, values in known.items()}
