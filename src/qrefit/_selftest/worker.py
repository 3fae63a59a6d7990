"""One engine of the self-test. It has a process to itself, because an engine that dies kills the one that made it."""

import dataclasses
import json
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import torch

from qrefit._check import CheckFailed
from qrefit._connect import connect
from qrefit._mismatch.trainer import load_trainer
from qrefit._selftest.engine import Engine
from qrefit._weights import Checkpoint

PROMPTS = [list(range(start, start + 12)) for start in (5, 50, 100, 150)]
STEPS = 8


def observe(kind: Engine, engine: Any, link: Any) -> dict[str, Any]:
    """Each prompt's `[logprob, token]` steps, and then each rank's `{tensor: [address, hash]}`."""
    decoded = [kind.decode(engine, prompt, STEPS) for prompt in PROMPTS]
    return {"decoded": decoded, "census": link._census()}


def against_transformers(link: Any, model: Any) -> dict[str, Any]:
    """The figures of `link.check`, and what it finds wrong, if anything."""
    try:
        return dataclasses.asdict(link.check(model)) | {"fault": None}
    except CheckFailed as failure:
        return dataclasses.asdict(failure.report) | {"fault": failure.faults}


def usage(link: Any, device: str) -> list[dict[str, int]]:
    """Each rank's, and last this process's, which stands for the trainer."""
    import psutil

    process = psutil.Process()
    device_bytes = torch.cuda.memory_allocated() if device == "cuda" else 0
    own = {"device_bytes": device_bytes, "rss_bytes": process.memory_info().rss, "open_files": process.num_fds()}
    return [*link._usage(), own]


def work(kind: Engine, engine: Any, folders: list[str], syncs: int, device: str) -> dict[str, Any]:
    """The engine has started on the last of `folders`, if there are any."""
    with connect(engine) as link:
        versions = [load_trainer(Checkpoint(folder), link._manifest, torch.device(device)) for folder in folders]
        result: dict[str, Any] = {"states": [observe(kind, engine, link)], "seconds": []}
        result["checks"] = [against_transformers(link, model) for model in versions[-1:]]
        for model in versions:
            result["seconds"].append(link.sync(model).seconds)
            result["states"].append(observe(kind, engine, link))
            result["checks"].append(against_transformers(link, model))
        if syncs:
            link.sync(versions[-1])  # Decoding leaves the cache's bookkeeping at another size than a flush does.
            result["usage"] = [usage(link, device)]
            # Counted down, so that the last is of the last version.
            result["seconds"] += [link.sync(versions[-1 - left % 2]).seconds for left in reversed(range(syncs))]
            result["usage"].append(usage(link, device))
            result["states"].append(observe(kind, engine, link))
    return result


def main(order: Path) -> None:
    # Written by the parent, in its private folder.
    kind, device, arguments, folders, syncs = pickle.loads(order.read_bytes())
    with kind.running(arguments) as engine:
        result = work(kind, engine, folders, syncs, device)
        order.with_suffix(".part").write_text(json.dumps(result))
        os.replace(order.with_suffix(".part"), order.with_suffix(".json"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
