"""The tensors that a worker starts on: quantized on their way in, already quantized, or made up."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from qrefit._dialects import members
from qrefit._errors import RecipeError
from qrefit._manifest import Manifest
from qrefit._receiver import probe_parts
from qrefit._sender import quantized_runs
from qrefit._weights import Checkpoint
from qrefit._weights.stored_scales import StoredScales
from qrefit._weights.widened import open_source
from qrefit.engines._respell import respelled
from qrefit.engines._stated import allowing_unused_patterns
from qrefit.engines._vllm.settings import DIALECT, Settings

Named = Iterator[tuple[str, torch.Tensor]]

_MANTISSA = 0x007FFFFF


class ColdLoad:
    """One worker's start-up."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        with allowing_unused_patterns():
            self.manifest = Manifest.resolve(settings.model, settings.recipe, revision=settings.revision)
        if self.manifest.digest != settings.digest:
            raise RecipeError(
                f"This worker finds other tensors in {settings.model} than the launcher did. "
                "Give every host the same model, and the same versions of qrefit and transformers."
            )
        self.scales = StoredScales(self.manifest)

    def tensors(self, device: torch.device) -> Named:
        settings = self._settings
        # Frozen tensors never come with a sync, so a model that has any is read from disk even as a dummy.
        if settings.dummy and not any(entry.frozen for entry in self.manifest.entries):
            self.scales.read_if_on_disk(settings.model)
            return self._dummy(device)
        checkpoint = (Checkpoint if settings.prequantized else open_source)(settings.model, settings.revision)
        self.scales.read(checkpoint)
        if not settings.prequantized:
            return self._quantized(checkpoint)
        tensors = respelled(checkpoint.items(), self.manifest, DIALECT)
        rounds_up = any(entry.format == "fp8" and entry.rule == "round_up" for entry in self.manifest.entries)
        return _with_powers_of_two(tensors) if rounds_up else tensors

    def _quantized(self, checkpoint: Checkpoint) -> Named:
        for entry, first, parts in quantized_runs(self.manifest, checkpoint):
            # Copies, since some loaders keep a tensor until its partner comes.
            yield from members(DIALECT.spell(entry, {name: part.clone() for name, part in parts.items()}), first)

    def _dummy(self, device: torch.device) -> Named:
        for entry in self.manifest.entries:
            stacks = DIALECT.spell(entry, probe_parts(replace(entry, count=1), device))
            yield from members({name: one.expand(entry.count, *one.shape[1:]) for name, one in stacks.items()})


def _with_powers_of_two(tensors: Iterable[tuple[str, torch.Tensor]]) -> Named:
    """Under `round_up` the engine keeps only the exponent of a block FP8 scale."""
    for name, tensor in tensors:
        if name.endswith("weight_scale_inv") and bool((tensor.float().view(torch.int32) & _MANTISSA).any()):
            raise RecipeError(
                f"{name} holds scales that are not powers of two, as scale_rule='round_up' needs. "
                "Leave that rule out, or start from the BF16 checkpoint."
            )
        yield name, tensor
