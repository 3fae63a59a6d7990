"""The planner's time and balance for a model of a trillion parameters. It needs no weights, no GPU and no download.

    python benchmarks/planner.py [--trainer-ranks 1024] [--tp-size 16] [--ep-size 16] [--replicas 32]
    python benchmarks/planner.py --projection 0.85   # the table of docs/projection.md, at this efficiency of a link

The model has Kimi-K2's shape. One process does all that a trainer rank does once for each layout, with the real
`ShardedSource`: it unpickles every rank's layout, plans tiles and rounds, and lays out its own buckets. It then counts
the traffic, which only `qrefit plan` does. The gather's time on the network is left out.

A rank's *fair share* is what it holds, once quantized, with each box divided among the ranks that hold it.
"""

import argparse
import contextlib
import gc
import math
import pickle
import time
from collections import Counter

import numpy as np
import transformers

from qrefit import Recipe
from qrefit._cli.plan import sglang_shares
from qrefit._link.outlet import GPU_BUCKET_BYTES
from qrefit._manifest import Manifest
from qrefit._plan.boxes import extent
from qrefit._plan.estimate import even_layouts, fsdp2_splits
from qrefit._plan.tiles import plan_tiles
from qrefit._plan.traffic import count_traffic
from qrefit._sharded.ranks import Alone
from qrefit._sharded.source import ShardedSource

CONFIGS = {
    "1T": transformers.DeepseekV3Config(
        vocab_size=163840,
        hidden_size=7168,
        intermediate_size=18432,
        moe_intermediate_size=2048,
        num_hidden_layers=61,
        num_attention_heads=64,
        num_key_value_heads=64,
        n_routed_experts=384,
        first_k_dense_replace=1,
        n_group=1,
        topk_group=1,
        dtype="bfloat16",
    ),
    "235B": transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=4096,
        moe_intermediate_size=1536,
        num_hidden_layers=94,
        num_attention_heads=64,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        dtype="bfloat16",
    ),
}


def trainers(ranks):
    """How each kind of trainer splits an entry. Ranks that get the same box are replicas."""
    shards, groups = max(ranks // 8, 1), max(ranks // 16, 1)
    return {
        "FSDP2": lambda entry: fsdp2_splits(entry, ranks),
        f"HSDP {ranks // shards} x {shards}": lambda entry: fsdp2_splits(entry, shards),
        # As torchtitan does it: FSDP2 cuts the rows of a group's experts.
        f"EP {groups} + FSDP2": lambda entry: (
            ((0, groups, 1), (1, ranks // groups, groups)) if entry.count > 1 else fsdp2_splits(entry, ranks)
        ),
        f"EP {groups} + DDP": lambda entry: ((0, groups, 1),) if entry.count > 1 else (),
    }


class FirstRank(Alone):
    """Rank 0, which holds a part of every tensor, in a group whose other ranks have sent their layouts."""

    def __init__(self, layouts):
        super().__init__()
        # Once round, so that no two boxes of a layout are one object.
        self._sent = [pickle.dumps([(i, tuple((a, b) for a, b in box)) for i, box in each]) for each in layouts]

    def gather(self, value):
        return [pickle.loads(each) for each in self._sent]


@contextlib.contextmanager
def timed(times, name):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    times[name] = time.process_time() - cpu
    times["wall"] = times.get("wall", 0) + time.perf_counter() - wall


def fair_shares(entries, layouts):
    per_value = [entry.nbytes() / math.prod((entry.count, *entry.shape)) for entry in entries]
    holders = Counter(held for layout in layouts for held in layout)
    each = {(i, box): math.prod(extent(box)) * per_value[i] / count for (i, box), count in holders.items()}
    return np.array([sum(map(each.get, layout)) for layout in layouts])


def measure(manifest, ranks, splits, shares):
    entries, times = manifest.entries, {}
    layouts = even_layouts(entries, ranks, splits)
    fair, own, source = fair_shares(entries, layouts), layouts[0], ShardedSource(manifest, FirstRank(layouts))
    del layouts
    gc.collect()
    with timed(times, "tiles"):
        source._plan(own)
    with timed(times, "rounds"):
        source.buffer_size(GPU_BUCKET_BYTES)
    with timed(times, "traffic"):
        traffic = count_traffic(entries, source._tiles, ranks, shares)
    quantized = np.zeros(ranks)
    for tiles in source._tiles.values():
        np.add.at(quantized, [tile.owner for tile in tiles], [tile.nbytes for tile in tiles])
    wall, sent = times.pop("wall"), np.add(traffic.sent, traffic.seams)
    busiest = sent.argmax()
    return [
        *(f"{each:.1f}" for each in (*times.values(), sum(times.values()), wall)),
        f"{sent.max() / 1e9:.2f}",
        f"{sent[busiest] / fair[busiest]:.2f}",
        f"{(sent / fair).max():.2f}",
        f"{(quantized / fair).max():.2f}",
        f"{sent.max() / sent.mean():.2f}",
    ]


def projected(model, recipe, ranks, tp_size, efficiency):
    """One column. docs/projection.md says where each rate was measured."""
    manifest = Manifest.resolve(CONFIGS[model], recipe)
    entries = manifest.entries
    tiles = plan_tiles(entries, even_layouts(entries, ranks, lambda entry: fsdp2_splits(entry, ranks)))
    traffic = count_traffic(entries, tiles, ranks, sglang_shares(manifest, tp_size, tp_size))
    received = max(traffic.received) / 1e9
    column = {
        "Trainer ranks": ranks,
        "Ranks of one engine": tp_size,
        "The model, GB": sum(entry.nbytes() for entry in entries) / 1e9,
        "Most that a trainer rank sends, GB": np.add(traffic.sent, traffic.seams).max() / 1e9,
        "Most that an engine rank receives, GB": received,
        "GPU work, s": 0.078 / 15 * received,
    }
    for gbps in (400, 100, 10):
        column[f"Plain sync at {gbps} Gbit/s, s"] = max(traffic.seconds(gbps) / efficiency, column["GPU work, s"])
    return column | {
        "Delta sync at 10 Gbit/s or more, s": 0.25 / 15 * received,
        "A delta's pause, image on the GPU, s": 0.010 + 0.017 / 15 * received,
        "The same, image on the host, s": 0.010 + received / 55,
    }


def print_projection(efficiency):
    columns = {
        f"{model}, {name}": projected(model, recipe, ranks, tp_size, efficiency)
        for model, ranks, tp_size in (("235B", 128, 8), ("1T", 1024, 16))
        for name, recipe in (("FP8", Recipe("fp8", "fp8")), ("MXFP4 experts", Recipe(moe="mxfp4")))
    }
    print("| |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for row in next(iter(columns.values())):
        values = (column[row] for column in columns.values())
        print(f"| {row} |", " | ".join(f"{x:,.0f}" if x >= 10 else f"{x:.2g}" for x in values), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"trainer-ranks": 1024, "tp-size": 16, "ep-size": 16, "replicas": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--formats", nargs="+", default=["fp8", "nvfp4"])
    parser.add_argument("--projection", type=float, metavar="EFFICIENCY")
    options = parser.parse_args()
    if options.projection:
        print_projection(options.projection)
        return
    ranks = options.trainer_ranks
    print(f"{ranks} trainer ranks, {options.tp_size * options.replicas} engine ranks. Targets: 10 s, and 1.25.")
    print(
        "Times are CPU seconds, but for Wall. Sent includes seams. Each ratio is the worst rank's, but for Busiest.\n"
    )
    print(
        "| Trainer | Format | Tiles | Rounds | Traffic | All | Wall | Most sent, GB | Busiest: sent / fair "
        "| Sent / fair | Quantized / fair | Sent / (total / ranks) |"
    )
    print("|---|---|" + "--:|" * 10)
    for format in options.formats:
        manifest = Manifest.resolve(CONFIGS["1T"], Recipe(format, format))
        shares = sglang_shares(manifest, options.tp_size, options.ep_size) * options.replicas
        for name, splits in trainers(ranks).items():
            print("|", " | ".join([name, format, *measure(manifest, ranks, splits, shares)]), "|", flush=True)


if __name__ == "__main__":
    main()
