"""The sender's copy of the checkpoint image, and what each update changed in it."""

from collections.abc import Iterable, Iterator

import torch

from qrefit._kernels.changes import Changes
from qrefit._kernels.compare import digest, take_changes
from qrefit._manifest import Manifest
from qrefit._manifest.image import ImageLayout
from qrefit._sender.packer import Bucket


def _worth_listing(size: int) -> float:
    """Past this many changed bytes a delta saves little, and listing them takes more memory than the bytes do.

    A stretch that is not listed costs its whole chunk, so a small one always is.
    """
    return max(0.35 * size, 1 << 16)


class SenderImage:
    """The trainer's copy of the image.

    It is sent in chunks of `chunk_bytes`. `base` is the digest of what it held before the last update, if whole.
    """

    def __init__(self, manifest: Manifest, device: torch.device, chunk_bytes: int) -> None:
        self._entries, self._layout, self._chunk_bytes = manifest.entries, ImageLayout(manifest), chunk_bytes
        self.bytes = torch.zeros(self._layout.nbytes, dtype=torch.uint8, device=device)
        self.digest: str | None = None
        self.base: str | None = None
        self._changes: dict[int, dict[int, Changes | None]] = {}

    def _segments(self, bucket: Bucket) -> Iterator[tuple[int, int, int]]:
        """Stretches that are alike in bucket and image: offset in each, and size. None crosses a chunk's end."""
        joined: list[list[int]] = []
        for index, first, count, offset in bucket.runs:
            entry = self._entries[index]
            here, there = entry.offsets(offset, count), entry.offsets(self._layout.starts[index], entry.count)
            for name, _, _, size in entry.parts:
                source, target = here[name], there[name] + first * size
                if joined and source - joined[-1][0] == target - joined[-1][1] == joined[-1][2]:
                    joined[-1][2] += count * size
                else:
                    joined.append([source, target, count * size])
        for source, target, size in joined:
            while size:
                step = min(size, self._chunk_bytes - target % self._chunk_bytes)
                yield source, target, step
                source, target, size = source + step, target + step, size - step

    def update(self, buckets: Iterable[Bucket]) -> None:
        """If this is interrupted, the image is no base for the next delta."""
        self.base, self.digest, self._changes = self.digest, None, {}
        for bucket in buckets:
            segments = list(self._segments(bucket))
            pairs = [(bucket.buffer[at : at + size], self.bytes[to : to + size]) for at, to, size in segments]
            if self.base is None:
                for new, old in pairs:
                    old.copy_(new)
                continue
            for (_, target, _), changes in zip(segments, take_changes(pairs, _worth_listing), strict=True):
                chunk, inside = divmod(target, self._chunk_bytes)
                if changes is None:
                    self._changes.setdefault(chunk, {})[inside] = None
                elif len(changes.steps):
                    self._changes.setdefault(chunk, {})[inside] = changes._replace(positions=changes.positions + inside)
        self.digest = digest(self.bytes)

    def chunks(self) -> Iterator[tuple[int, torch.Tensor, Changes | None]]:
        """Each chunk's start and bytes, and its changes against `base` where they are few. To be read once."""
        for number, chunk in enumerate(self.bytes.split(self._chunk_bytes)):
            pieces = [piece for _, piece in sorted(self._changes.pop(number, {}).items())]
            sparse = [piece for piece in pieces if piece is not None]
            changes = None
            if self.base is not None and len(sparse) == len(pieces):
                sparse = sparse or [Changes(chunk.new_empty(0, dtype=torch.int32), chunk.new_empty(0))]
                changes = Changes(*(torch.cat(each) if each[1:] else each[0] for each in zip(*sparse, strict=True)))
            yield number * self._chunk_bytes, chunk, changes
