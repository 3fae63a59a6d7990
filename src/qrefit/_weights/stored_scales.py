"""The NVFP4 activation scales that a checkpoint holds, in any dialect."""

import logging
import os
from collections.abc import Iterable, Iterator

import torch

from qrefit._manifest import Entry, Manifest, naming
from qrefit._manifest.entry import DEFAULT_INPUT_SCALE
from qrefit._manifest.locate import quantization_of
from qrefit._weights.checkpoint import Checkpoint
from qrefit._weights.scales import ScaleState, is_state, scale_for, scale_of

_log = logging.getLogger("qrefit")
_MULTIPLIER, _DIVISOR = "input_scale", "input_global_scale"


class StoredScales:
    """Collects scales as a checkpoint is read. `values` are by `Entry.name`: float32, one for each member."""

    def __init__(self, manifest: Manifest) -> None:
        self._entries = {
            naming.module_of(entry.name): entry for entry in manifest.entries if entry.activations and entry.has_global
        }
        self._is_quantized = bool(quantization_of(manifest.config or {}))
        self.values: dict[str, torch.Tensor] = {}

    def watch(self, pairs: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Passes a checkpoint's tensors on, and notes the scales among them."""
        for name, tensor in pairs:
            if name.endswith((_MULTIPLIER, _DIVISOR)):
                self._note(name, tensor)
            yield name, tensor

    def read(self, checkpoint: Checkpoint) -> None:
        """Reads a checkpoint's scales, and none of its weights."""
        for name in checkpoint:
            if name.endswith((_MULTIPLIER, _DIVISOR)):
                self._note(name, checkpoint[name])
            elif is_state(name):
                in_use = ScaleState.from_tensor(checkpoint[name]).in_use
                for entry in self._entries.values():
                    if (exponent := scale_for(in_use, entry.name)) is not None:
                        self._of(entry).fill_(scale_of(exponent))

    def read_if_on_disk(self, model: str | os.PathLike[str]) -> None:
        """As `read`, if there is such a folder and it has weights. Nothing is downloaded."""
        if self._entries and (checkpoint := Checkpoint.on_disk(model)) is not None:
            self.read(checkpoint)
        elif self._entries and self._is_quantized:
            _log.warning("%s is not on disk, so NVFP4 activation scales are 1.0 until a trainer sends its own.", model)

    def _note(self, name: str, tensor: torch.Tensor) -> None:
        template, member = naming.split_member(name)
        entry = self._entries.get(naming.module_of(template))
        if entry is None or member >= entry.count:
            return
        scale = tensor.float().max()
        self._of(entry)[member] = scale.reciprocal() if name.endswith(_DIVISOR) else scale

    def _of(self, entry: Entry) -> torch.Tensor:
        if entry.name not in self.values:
            self.values[entry.name] = torch.full((entry.count,), DEFAULT_INPUT_SCALE, dtype=torch.float32, device="cpu")
        return self.values[entry.name]
