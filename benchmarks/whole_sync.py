"""What sglang_sync.py and vllm_sync.py share: the measures of a link, and the waves in which engines take turns."""

import argparse
import cProfile
import dataclasses
import json
import multiprocessing
import pstats
import tempfile
import time
from pathlib import Path

import torch

import qrefit
from qrefit._bench.delta import measure_delta, one_step_apart
from qrefit._bench.model import Shape, usual_recipe
from qrefit._bench.sync import measure_sync

STOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# Without a GPU, narrow layers try a script out. Stock SGLang then has no FP8, and is fed BF16.
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
NEAR = "gpu" if ON_GPU else "host"
NARROW = {} if ON_GPU else {"experts": 8, "width": 128, "hidden": 256}


def recipe_of(name):
    return qrefit.Recipe() if name == "bf16" else usual_recipe(name)


def quantized_by_verl(weights):
    """For each weight, its pairs in an FP8 checkpoint."""
    if not ON_GPU:
        yield from ([pair] for pair in weights.items())
        return
    from verl.utils.kernel.fp8_kernel import scaled_fp8_blockwise

    for name, weight in weights.items():
        tensors = scaled_fp8_blockwise(weight, [128, 128]) if name.endswith("_proj.weight") else [weight]
        yield list(zip((name, f"{name}_scale_inv"), tensors, strict=False))


def measure_link(link, weights, repeats=9):
    """Adds what `verify` finds, and the peaks of memory in one more sync, beyond what each side holds between syncs."""
    result = dataclasses.asdict(measure_sync(link, weights, repeats))
    return result | (peaks(link, weights) if ON_GPU else {}) | {"differing": link.verify(weights)}


def peaks(link, weights):
    idle, held = link._usage()[0]["device_bytes"], torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    link.sync(weights)
    buffers = sum(len(each.tensor) for each in link._parts.outlet._buffers)
    sender = buffers + torch.cuda.max_memory_allocated() - held
    return {"sender_bytes": sender, "receiver_bytes": link._usage()[0]["peak_bytes"] - idle}


def trainer_weights(shape, options, stacked):
    distinct = dataclasses.replace(shape, layers=options.distinct or shape.layers)
    return shape.repeated(distinct.weights(DEVICE, stacked=stacked))


def measure_ours(engine, shape, options):
    weights = trainer_weights(shape, options, stacked=False)
    with qrefit.connect(engine, rollback_on=NEAR) as link:
        yield "separate", measure_link(link, weights)
        if options.profile:
            with cProfile.Profile() as profile:
                link.sync(weights)
            pstats.Stats(profile).sort_stats("tottime").print_stats(14)
    with qrefit.connect(engine, rollback_on="reserved") as link:
        yield "separate, reserved rollback", measure_link(link, weights)


def measure_stacked(engine, shape, options):
    weights = trainer_weights(shape, options, stacked=True)
    with qrefit.connect(engine, rollback_on=NEAR) as link:
        yield "stacked", measure_link(link, weights)
    with qrefit.connect(engine, on_failure="block") as link:
        yield "stacked, no rollback", measure_link(link, weights)


def measure_buckets(engine, shape, options):
    """The sender's buffers are two buckets."""
    weights = trainer_weights(shape, options, stacked=False)
    for size in (1280 << 20, 470 << 20):
        with qrefit.connect(engine, rollback_on=NEAR, bucket_bytes=size) as link:
            yield f"separate, buckets of {size >> 20} MiB", measure_link(link, weights)


def measure_host(engine, shape, options):
    with qrefit.connect(engine, rollback_on="host") as link:
        weights = trainer_weights(shape, options, stacked=True)
        yield "stacked, host rollback", measure_link(link, weights, 1)


def measure_staged(engine, shape, options):
    """In FP8, with the image on the GPU."""
    versions = one_step_apart(shape, DEVICE)
    yield "computing a delta", dataclasses.asdict(measure_delta(shape, "fp8", versions))
    torch.cuda.empty_cache()
    with qrefit.connect(engine, staged=True, image_on=NEAR) as link:
        link.sync(versions[0])
        yield "full", middle(link, versions, 7)
    with qrefit.connect(engine, delta=True, image_on=NEAR) as link:
        link.sync(versions[0])
        yield "delta", middle(link, versions, 7)


def middle(link, versions, count):
    """The sync with the median pause. Every layer differs between the two versions, so each sync rebuilds all."""
    reports = [link.sync(versions[step % 2]) for step in range(1, count + 1)]
    reports.sort(key=lambda report: report.pause_seconds)
    pauses, differing = [each.pause_seconds for each in reports], link.verify(versions[count % 2])
    return dataclasses.asdict(reports[count // 2]) | {
        "pauses": pauses,
        "all": sorted(each.seconds for each in reports),
        "differing": differing,
    }


MEASURES = {"sync": measure_ours, "stacked": measure_stacked, "buckets": measure_buckets}
MEASURES |= {"host": measure_host, "staged": measure_staged}


def work(running, ours, stocks, spec, options, ready, turn):
    """`running(name, folder, parts)` is a context with an engine on dummy weights. `ours` adds to `MEASURES`."""
    name, *parts = spec.split(":")

    def report(case, figures):
        line = json.dumps([name, case, figures])
        with options.out.open("a") as file:
            print(line, file=file)
        print(*json.loads(line, parse_float=lambda x: round(float(x), 4)), flush=True)

    shape, stock = Shape(layers=options.layers, **NARROW), name.startswith("stock")
    measures = [(stocks if stock else MEASURES | ours)[part] for part in parts or ["sync"]]
    with tempfile.TemporaryDirectory() as folder:
        config = shape.config() | ({"quantization_config": STOCK_FP8} if stock and ON_GPU else {})
        Path(folder, "config.json").write_text(json.dumps(config))
        started = time.perf_counter()
        with running(name, folder, parts) as engine:
            report("start on dummy weights", {"seconds": time.perf_counter() - started})
            ready.set()
            turn.wait()
            for measure in measures:
                for case, figures in measure(engine, shape, options):
                    report(case, figures)
                torch.cuda.empty_cache()


def main(description, running, ours, stocks):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("waves", nargs="+", help="formats, bf16 or stock, joined by commas")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--distinct", type=int, help="how many layers have trainer weights of their own; saves memory")
    parser.add_argument("--out", type=Path, default=Path("syncs.jsonl"), help="each result is appended")
    parser.add_argument("--profile", action="store_true", help="print where the trainer's side spends its time")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    for wave in options.waves:
        workers = [(name, context.Event(), context.Event()) for name in wave.split(",")]
        jobs = ((running, ours, stocks, name, options, *events) for name, *events in workers)
        processes = [context.Process(target=work, args=job) for job in jobs]
        for process in processes:
            process.start()
        for process, (_, ready, _) in zip(processes, workers, strict=True):
            while process.is_alive() and not ready.wait(0.1):
                pass
        for process, (name, _, turn) in zip(processes, workers, strict=True):
            turn.set()
            process.join()
            if process.exitcode:
                print(f"{name} failed with status {process.exitcode}")
