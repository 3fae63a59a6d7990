"""Compares a trainer's QAT with what its engines compute."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from qrefit._errors import SyncError
from qrefit._link.replica import Replica
from qrefit._manifest.choice import summary
from qrefit._recipe import Recipe
from qrefit._weights import model_of
from qrefit._weights.scales import KEEP, QAT, Handover

_Covered = frozenset[tuple[str, str, torch.dtype]]


def _model_with_qat(weights: Any) -> Any:
    """The module that would hold the QAT of `weights`: a transformers model, or the first of Megatron's chunks."""
    module = weights[0] if isinstance(weights, list | tuple) and weights else weights
    while isinstance(module, nn.Module):
        if QAT in vars(module):
            return module
        module = module._modules.get("module")
    return model_of(weights)


class Agreement:
    """A link's comparison of its trainer's QAT with its engines. It gives each warning once."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._checked: set[object] = set()
        self._warned: set[str] = set()
        self._last: Handover | None = None

    def open(self, weights: Any, *, verify: bool, groups: Sequence[Any] = ()) -> Handover:
        """What to send in place of `weights`. Raises if their QAT has other weights than the engines would."""
        model = _model_with_qat(weights)
        qat = getattr(model, QAT, None)
        if (
            qat is not None
            and not verify
            and self._replicas  # A rank without engines leaves the comparison to those that have some.
            and (terms := (qat.recipe, qat.weight_only, qat.covered)) not in self._checked
        ):
            self._check(*terms, layers=getattr(qat, "layers", None))
            self._check_dtypes(model, qat.covered)
            self._checked.add(terms)
        return Handover(weights, renew=not verify, groups=groups, last=self._last, unmeasured=KEEP)

    def commit(self, handover: Handover) -> None:
        """An engine has committed what was sent. Those that failed get the same scales with their next weights."""
        if not handover.renew:
            return
        handover.commit()
        if self._last is not None and self._last.exponents and not handover.exponents:
            self._warn(
                "These weights came without NVFP4 activation scales, unlike those of the last sync. "
                "Send the model or its state_dict(): named_parameters() has no scales."
            )
        calibrated = any(replica.hello["ranks"][0].get("calibrated") for replica in self._replicas)
        if calibrated and None in handover.exponents.values():
            self._warn(
                "QAT has not measured its NVFP4 activation scales yet and rounds with 1.0, while the engine keeps its "
                "own. They agree from the first sync after a forward pass. To agree now, calibrate and then sync."
            )
        if handover.owner is not None and not handover.groups and dist.is_initialized() and dist.get_world_size() > 1:
            self._warn(
                "Only this rank's NVFP4 activation scales were sent, and the other ranks keep their old ones. "
                "Call sync from every rank, with their process group given to connect."
            )
        self._last = replace(handover, weights=None, owner=None, last=None)

    def _check_dtypes(self, model: Any, covered: _Covered) -> None:
        """A BF16 master is rounded by neither side, so it suits an FP16 engine too."""
        ours = {dtype for _, _, dtype in covered}
        theirs = {entry.dtype for entry in self._replicas[0].manifest.own if entry.format}
        if ours - theirs and next(each.dtype for each in model.parameters() if each.ndim > 1) != torch.bfloat16:
            here, there = (ours - theirs).pop(), theirs.pop()
            raise SyncError(
                f"QAT rounds the weights to {here} before it quantizes them, and a sync to the engine's {there}. "
                f"Nothing changed. Start the engine in {here}, or, for float32 masters, set model.config.dtype = "
                f"{there} and call enable_qat again."
            )

    def _check(
        self, recipe: Recipe, weight_only: frozenset[str], covered: _Covered, layers: frozenset[int] | None
    ) -> None:
        """`layers` are those of a pipeline stage, beyond which `covered` says nothing."""
        manifest = self._replicas[0].manifest
        theirs = manifest.recipe
        ours = manifest.with_recipe(replace(recipe, activations=theirs.activations, frozen=theirs.frozen))
        if lines := ours.differences(manifest):
            if manifest.wide:
                lines.append(f"the engine has added {list(manifest.wide)} to `ignore`, since it cannot quantize them")
            raise SyncError(
                f"The model's QAT (here) is not the engine's recipe (there): {'; '.join(lines)}. Nothing changed. "
                "Call enable_qat(model, link.recipe)."
            )
        formats = {piece.entry: format for name, format, _ in covered for piece in manifest.held_in(name)[0]}
        differing = [e for i, e in enumerate(manifest.own) if not e.frozen and formats.get(i) != e.format]
        if layers is not None:
            differing = [e for e in differing if e.layer.rpartition(".")[2] in map(str, layers)]
        if names := [entry.name for entry in differing]:
            raise SyncError(
                f"QAT and the engine differ in {summary(names, 3)}, though their recipes agree. Nothing changed. If "
                "the trainer's model has other names than the checkpoint, use patterns that match both, like "
                "`layers.0`, or for a Megatron model give enable_qat the checkpoint as `config`. If the engine's "
                "checkpoint holds these layers quantized, give enable_qat link.recipe."
            )
        kinds = sorted({(entry.role, entry.format) for entry in manifest.own if entry.format})
        for replica in self._replicas:
            served = replica.manifest.served_recipe
            for role, format in kinds:
                here = None if format in weight_only else recipe._input_rule(format, role)
                there = None if format in replica.weight_only else served._input_rule(format, role)
                if here and not there:
                    self._warn(
                        f"QAT rounds the activations of {format} layers, and the engine's kernel leaves them alone. "
                        f"Call enable_qat(model, link.recipe), or use enable_qat(..., weight_only=[{format!r}])."
                    )
                elif there and not here:
                    self._warn(
                        f"The engine's kernel rounds the activations of {format} layers, and QAT leaves them alone. "
                        "Call enable_qat(model, link.recipe)."
                    )
                elif here != there:
                    self._warn(
                        f"QAT scales the activations of {format} layers otherwise than the engine's kernel. "
                        f"Use activations={served.activations!r} in the recipe, or enable_qat(model, link.recipe)."
                    )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
