"""The checkpoint image: every entry that a sync sends, in the manifest's order, in one flat buffer."""

import torch

from qrefit._manifest.manifest import Manifest


class ImageLayout:
    """Where things lie in an image. Padding is zero."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.starts: dict[int, int] = {}
        self.layers: dict[str, range] = {}
        self.nbytes = 0
        for index, entry in enumerate(manifest.entries):
            if not entry.frozen:
                self.starts[index] = first = self.nbytes
                self.nbytes += entry.nbytes()
                self.layers[entry.layer] = range(self.layers.get(entry.layer, range(first, 0)).start, self.nbytes)

    def parts(self, layer: str, layer_bytes: torch.Tensor) -> dict[int, dict[str, torch.Tensor]]:
        """Each entry's arrays, as views of the layer's own stretch of the image."""
        entries, base = self._manifest.entries, self.layers[layer].start
        indices = (index for index in self._manifest.layers[layer] if index in self.starts)
        return {i: entries[i].views(layer_bytes, self.starts[i] - base, entries[i].count) for i in indices}
