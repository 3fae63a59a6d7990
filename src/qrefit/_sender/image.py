"""A trainer rank's image: all the bytes that it sends in a sync, and what the last update changed in them."""

import threading
from collections.abc import Iterator, Sequence

import torch

from qrefit._kernels.changes import Changes
from qrefit._kernels.compare import take_changes
from qrefit._manifest.entry import Entry
from qrefit._plan.boxes import Box, Parcel, Run, Share, cut, stored_as


def _worth_listing(size: int) -> float:
    """Past this many changed bytes a delta saves little, and listing them takes more memory than the bytes do.

    A stretch that is not listed costs its whole round, so a small one always is.
    """
    return max(0.35 * size, 1 << 16)


class SenderImage:
    """One parcel for each round, with zeros as padding.

    `name` is that of the update whose bytes it holds, and `base` that of the one before, if that was complete.
    """

    def __init__(self, entries: Sequence[Entry], rounds: Sequence[tuple[list[Run], int]], device: torch.device) -> None:
        self._entries, self.device = entries, device
        sizes = [size for _, size in rounds]
        stretches = torch.zeros(sum(sizes), dtype=torch.uint8, device=device).split(sizes)
        self.rounds = [Parcel(runs, data) for (runs, _), data in zip(rounds, stretches, strict=False)]
        self._places: dict[tuple[int, Box], list[tuple[int, Run]]] = {}
        for number, parcel in enumerate(self.rounds):
            for run in parcel.runs:
                self._places.setdefault((run.entry, run.box[1:]), []).append((number, run))
        self.name: str | None = None
        self.base: str | None = None
        self._changes: dict[int, dict[int, Changes | None]] = {}
        # The rounds that this update has filled, and those of `base`. A draft's may be left out.
        self._filled: set[int] = set()
        self._in_base: set[int] = set()
        self._cutting = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(len(self.rounds[number].data) for number in self._filled)

    def _stretches(self, run: Run) -> Iterator[tuple[int, int, int, int]]:
        """Each part of a bucket's run: its offset there, a round of the image, its offset in that, and its size."""
        stored, (first, last) = stored_as(self._entries[run.entry], run.box), run.box[0]
        for number, place in self._places.get((run.entry, run.box[1:]), ()):
            low, high = place.box[0]
            start, stop = max(first, low), min(last, high)
            if start < stop:
                here, there = stored.offsets(run.offset, last - first), stored.offsets(place.offset, high - low)
                for name, _, _, size in stored.parts:
                    source, target = here[name] + (start - first) * size, there[name] + (start - low) * size
                    yield source, number, target, (stop - start) * size

    def _segments(self, bucket: Parcel) -> list[list[int]]:
        """The same for all of a bucket, with neighbours joined."""
        joined: list[list[int]] = []
        for source, number, target, size in (each for run in bucket.runs for each in self._stretches(run)):
            last = joined[-1] if joined else None
            if last and number == last[1] and source - last[0] == target - last[2] == last[3]:
                last[3] += size
            else:
                joined.append([source, number, target, size])
        return joined

    def open(self) -> None:
        """Begins an update. Unless that is sealed, the image is no base for the next delta."""
        self.base, self.name, self._changes = self.name, None, {}
        self._in_base, self._filled = self._filled, set()

    def take(self, bucket: Parcel) -> None:
        segments = self._segments(bucket)
        self._filled.update(number for _, number, _, _ in segments)
        pairs = [(bucket.data[at:][:size], self.rounds[number].data[to:][:size]) for at, number, to, size in segments]
        if self.base is None:
            for new, old in pairs:
                old.copy_(new)
        else:
            for (_, number, target, _), changes in zip(segments, take_changes(pairs, _worth_listing), strict=True):
                if changes is None:
                    self._changes.setdefault(number, {})[target] = None
                elif len(changes.steps):
                    self._changes.setdefault(number, {})[target] = Changes(changes.positions + target, changes.steps)

    def seal(self, name: str) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # Other threads read it next.
        self.name = name

    def changes(self, number: int) -> Changes | None:
        """How a round differs from that of `base`, if in few bytes."""
        pieces = [piece for _, piece in sorted(self._changes.get(number, {}).items())]
        sparse = [piece for piece in pieces if piece is not None]
        if self.base is None or number not in self._in_base or len(sparse) < len(pieces):
            return None
        if not sparse:
            empty = self.rounds[number].data[:0]
            return Changes(empty.int(), empty)
        if len(sparse) == 1:
            return sparse[0]
        return Changes(*(torch.cat(each) for each in zip(*sparse, strict=True)))

    def most_changes(self) -> int:
        """In any one round, of those that are listed."""
        rounds = (filter(None, pieces.values()) for pieces in self._changes.values())
        return max((sum(len(piece.steps) for piece in pieces) for pieces in rounds), default=0)

    def part(self, number: int, share: Share) -> Parcel:
        """What a share has of a round."""
        whole = self.rounds[number]
        return cut(self._entries, whole, share) if number in self._filled else Parcel([], whole.data[:0])

    def changed_part(self, number: int, share: Share) -> tuple[Parcel, Changes] | None:
        """That part and how it differs from `base`, if it is not empty and differs in few bytes."""
        whole, changes = self.rounds[number], self.changes(number)
        if changes is None or not (parcel := self.part(number, share)).runs:
            return None
        if parcel is whole or not len(changes.steps):
            return parcel, changes
        # Laid out as the bytes are, the steps can be cut as they are. The lock keeps that to one copy at a time.
        with self._cutting:
            steps = torch.zeros_like(whole.data)
            steps[changes.positions] = changes.steps
            steps = cut(self._entries, Parcel(whole.runs, steps), share).data
            [changes] = take_changes([(steps, torch.zeros_like(steps))], lambda size: size)
        assert changes is not None
        return parcel, changes

    def forget_changes(self) -> None:
        self.base, self._changes = None, {}
