"""Random manifests, shards and needs, and the ranks of a trainer as threads."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from hypothesis import strategies as st

from qrefit import Recipe
from qrefit._formats import FORMATS, families
from qrefit._manifest import Manifest
from qrefit._manifest.entry import Entry
from qrefit._plan.boxes import block_of
from qrefit._sharded.ranks import Ranks

ALL_FORMATS = [*families(), None]
BUCKET_BYTES = st.sampled_from([1, 20_000, 150_000, 1 << 22])


def manifest_of(format):
    """Two layers, each with experts that end in a ragged block, two fused matrices and a norm."""
    quantized = {"format": format, "rule": FORMATS[format].rule(None)} if format else {}
    cols, entries = 160 if format == "fp8" else 256, []
    for layer in ("layers.0", "layers.1"):
        entries += [
            Entry(f"{layer}.experts.{{}}.w", (300, cols), torch.bfloat16, 3, layer=layer, **quantized),
            Entry(f"{layer}.q", (256, 128), torch.bfloat16, layer=layer, group=f"{layer}.qk", **quantized),
            Entry(f"{layer}.k", (128, 128), torch.bfloat16, layer=layer, group=f"{layer}.qk", **quantized),
            Entry(f"{layer}.norm", (50,), torch.bfloat16, layer=layer),
        ]
    return Manifest(tuple(entries), Recipe())


def sizes_of(entry):
    return entry.count, *entry.shape


def _spans(random, size, step):
    inner = range(step, size, step)
    return list(itertools.pairwise([0, *sorted(random.sample(inner, min(random.randint(0, 2), len(inner)))), size]))


def random_layouts(random, entries, ranks):
    """Boxes with any edges. A rank may hold several of an entry, or none, and several ranks may hold one."""
    layouts = [[] for _ in range(ranks)]
    for index, entry in enumerate(entries):
        for box in itertools.product(*(_spans(random, size, 1) for size in sizes_of(entry))):
            for rank in random.sample(range(ranks), random.choice([1, random.randint(1, ranks)])):
                layouts[rank].append((index, box))
    return layouts


def random_share(random, entries):
    """Needs of whole blocks, some with a gap, for most entries."""
    share = {}
    for index, entry in enumerate(entries):
        if random.random() < 0.8:
            spans = (_spans(random, size, step) for size, step in zip(sizes_of(entry), block_of(entry), strict=True))
            share[index] = tuple(tuple(each[random.randrange(len(each)) % 2 :: 2]) for each in spans)
    return share


class ThreadRanks(Ranks):
    """One of the ranks that `on_threads` runs. `exchanged` counts the bytes that it sent to the others."""

    def __init__(self, rank, board, barrier):
        self.rank, self.size, self.device = rank, len(board), torch.device("cpu")
        self._board, self._barrier, self.exchanged = board, barrier, 0
        self._global, self._error, self._interrupts, self._told = range(self.size), None, 0, 0

    def gather(self, value):
        self._board[self.rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values

    def keep_largest(self, tensor):
        tensor.copy_(torch.stack(self.gather(tensor.clone())).amax(0))

    def exchange(self, memory, sends, receives):
        posted = self.gather({peer: memory[where].clone() for peer, where in sends.items()})
        assert set(receives) == {peer for peer, each in enumerate(posted) if self.rank in each}
        for peer, where in receives.items():
            memory[where] = posted[peer][self.rank]
        self.exchanged += sum(where.stop - where.start for where in sends.values())


def on_threads(size, work):
    """The results of `work(ranks)` on each rank."""
    board, barrier = [None] * size, threading.Barrier(size, timeout=60)
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, ThreadRanks(rank, board, barrier)) for rank in range(size)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: "Barrier" in repr(error))
    return [future.result() for future in futures]
