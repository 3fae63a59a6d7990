"""The NVFP4 activation scales that an engine keeps for as long as a trainer sends none of its own."""

from collections.abc import Mapping

import torch

from qrefit._manifest import Manifest
from qrefit._manifest.entry import DEFAULT_INPUT_SCALE
from qrefit._plan.boxes import Parts
from qrefit._weights.scales import KEEP
from qrefit._weights.stored_scales import StoredScales


class KeptScales:
    """Each layer's scales in use: the checkpoint's at first, then those of the last sync that had any.

    Live storage cannot give them back, since a back end may fuse or invert them, and sleep wipes it.
    """

    def __init__(self, manifest: Manifest, stored: StoredScales | None) -> None:
        self._entries = manifest.entries
        self._stored = stored.values if stored else {}
        self._in_use: dict[str, torch.Tensor] = {}
        self._before: dict[str, torch.Tensor] = {}

    def are_measured(self) -> bool:
        """Whether any differs from the default."""
        return any(bool((each != DEFAULT_INPUT_SCALE).any()) for each in (self._in_use or self._stored).values())

    def settle(self) -> None:
        """Makes the scales in use those that `roll_back` returns to."""
        self._before = dict(self._in_use)

    def roll_back(self) -> None:
        self._in_use = dict(self._before)

    def filled(self, layer: str, parts: Mapping[int, Parts], *, adopt: bool) -> Mapping[int, Parts]:
        """A layer's parts, with the scales in use wherever the trainer sent `KEEP`. With `adopt`, they are kept."""
        indices = sorted(index for index, arrays in parts.items() if "input_scale" in arrays)
        if not indices:
            return parts
        sent = torch.cat([parts[index]["input_scale"] for index in indices])
        kept = self._in_use.get(layer)
        if kept is None:
            kept = torch.cat([self._at_start(index) for index in indices]).to(sent.device)
        scales = torch.where(sent == KEEP, kept, sent)
        if adopt:
            self._in_use[layer] = scales
        # A loader may write to what it is given, and a copy plan reads it in words of up to 16 bytes.
        pieces = [piece.clone() for piece in scales.split([self._entries[index].count for index in indices])]
        filled = {index: {**parts[index], "input_scale": piece} for index, piece in zip(indices, pieces, strict=True)}
        return {**parts, **filled}

    def _at_start(self, index: int) -> torch.Tensor:
        entry = self._entries[index]
        if entry.name in self._stored:
            return self._stored[entry.name]
        return torch.full((entry.count,), DEFAULT_INPUT_SCALE, dtype=torch.float32, device="cpu")
