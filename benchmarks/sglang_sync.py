"""A whole sync into real SGLang with CUDA graphs, beside stock SGLang fed by verl's FP8 kernel.

    python benchmarks/sglang_sync.py stock,int4,fp8:sync:staged:host mxfp4,nvfp4 --out results.jsonl

Each argument is a wave: its engines start together, and then take turns on the GPU. Trainer and engine share it.
A format may name what to measure, as in fp8:sync:host:staged.
Stock gets its best case: no gather, no HTTP, one cache flush a sync. It needs SGLang 1.0.1 and verl 0.9.1.
"""

import argparse
import cProfile
import dataclasses
import json
import multiprocessing
import pstats
import statistics
import tempfile
import time
from pathlib import Path

import torch

import qrefit
from qrefit._bench.delta import measure_delta, one_step_apart
from qrefit._bench.model import Shape, usual_recipe
from qrefit._bench.sync import REST_SECONDS, measure_sync
from qrefit._selftest.model import small_engine
from qrefit.engines.sglang import launch_args

STOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
BUCKET_BYTES = 2 << 30


def stock_sync(engine, weights, flattened):
    from sglang.srt.utils import MultiprocessingSerializer
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket
    from verl.utils.kernel.fp8_kernel import scaled_fp8_blockwise

    def send(pairs):
        if not flattened:
            return engine.update_weights_from_tensor(pairs, flush_cache=False)
        flat = FlattenedTensorBucket(named_tensors=pairs)
        fields = {"flattened_tensor": flat.flattened_tensor, "metadata": flat.metadata}
        payload = [MultiprocessingSerializer.serialize(fields)]
        return engine.update_weights_from_tensor(payload, load_format="flattened_bucket", flush_cache=False)

    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    started, replies, pairs, size = time.perf_counter(), [engine.begin_weight_update()], [], 0
    for name, weight in weights.items():
        tensors = scaled_fp8_blockwise(weight, [128, 128]) if name.endswith("_proj.weight") else [weight]
        pairs += zip((name, f"{name}_scale_inv"), tensors, strict=False)
        size += tensors[0].nbytes
        if size >= BUCKET_BYTES:
            replies.append(send(pairs))
            pairs, size = [], 0
    replies += [send(pairs), engine.end_weight_update()]
    assert all(reply[0] for reply in replies) and engine.flush_cache().success, replies
    return time.perf_counter() - started


def measure_stock(engine, shape, options):
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

    monkey_patch_torch_reductions()
    weights = shape.weights(torch.device("cuda"), stacked=False)
    first = stock_sync(engine, weights, flattened=True)
    flattened = [stock_sync(engine, weights, flattened=True) for _ in range(3)]
    yield "flattened_bucket", {"first_seconds": first, "seconds": statistics.median(flattened), "all": flattened}
    yield "list", {"seconds": stock_sync(engine, weights, flattened=False)}


def measure_link(link, weights, repeats=9):
    """Adds the peaks of memory in one more sync, beyond what each side holds between syncs."""
    result = dataclasses.asdict(measure_sync(link, weights, repeats))
    idle, held = link._usage()[0]["device_bytes"], torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    link.sync(weights)
    buffers = sum(len(each.tensor) for each in link._parts.outlet._buffers)
    result["sender_bytes"] = buffers + torch.cuda.max_memory_allocated() - held
    return result | {"receiver_bytes": link._usage()[0]["peak_bytes"] - idle}


def trainer_weights(shape, options, stacked):
    distinct = dataclasses.replace(shape, layers=options.distinct or shape.layers)
    return shape.repeated(distinct.weights(torch.device("cuda"), stacked=stacked))


def measure_ours(engine, shape, options):
    weights = trainer_weights(shape, options, stacked=False)
    with qrefit.connect(engine, rollback_on="gpu") as link:
        yield "separate", measure_link(link, weights)
        if options.profile:
            with cProfile.Profile() as profile:
                link.sync(weights)
            pstats.Stats(profile).sort_stats("tottime").print_stats(14)
        del weights
        torch.cuda.empty_cache()
        weights = trainer_weights(shape, options, stacked=True)
        yield "stacked", measure_link(link, weights)
        yield "check", {"differing": link.verify(weights)}  # The stacked weights are other values.
    with qrefit.connect(engine, on_failure="block") as link:
        yield "stacked, no rollback", measure_link(link, weights, 5)


def measure_host(engine, shape, options):
    with qrefit.connect(engine, rollback_on="host") as link:
        weights = trainer_weights(shape, options, stacked=True)
        yield "stacked, host rollback", dataclasses.asdict(measure_sync(link, weights, 1))


def measure_staged(engine, shape, options):
    """In FP8, with the image on the GPU."""
    versions = one_step_apart(shape, torch.device("cuda"))
    yield "computing a delta", dataclasses.asdict(measure_delta(shape, "fp8", versions))
    torch.cuda.empty_cache()
    with qrefit.connect(engine, staged=True, image_on="gpu") as link:
        link.sync(versions[0])
        yield "full", middle([link.sync(versions[step % 2]) for step in range(1, 8)])
    with qrefit.connect(engine, delta=True, image_on="gpu") as link:
        link.sync(versions[0])
        yield "delta", middle([link.sync(versions[step % 2]) for step in range(1, 4)])
        yield "check", {"differing": link.verify(versions[1])}


def middle(reports):
    """The sync with the median pause. Every layer differs between the two versions, so each sync rebuilds all."""
    reports.sort(key=lambda report: report.pause_seconds)
    return dataclasses.asdict(reports[len(reports) // 2]) | {"pauses": [each.pause_seconds for each in reports]}


MEASURES = {"sync": measure_ours, "host": measure_host, "staged": measure_staged}


def work(spec, options, ready, turn):
    import sglang

    name, *parts = spec.split(":")

    def report(case, figures):
        line = json.dumps([name, case, figures])
        with options.out.open("a") as file:
            print(line, file=file)
        print(*json.loads(line, parse_float=lambda x: round(float(x), 4)), flush=True)

    shape, flags = Shape(layers=options.layers), small_engine(cpu=False) | {"load_format": "dummy"}
    flags["mem_fraction_static"] = 0.95  # Only an upper bound: max_total_tokens sizes the cache.
    with tempfile.TemporaryDirectory() as folder:
        stock = name == "stock"
        measures = [measure_stock] if stock else [MEASURES[part] for part in parts or ["sync"]]
        config = shape.config() | ({"quantization_config": STOCK_FP8} if stock else {})
        Path(folder, "config.json").write_text(json.dumps(config))
        started = time.perf_counter()
        arguments = {"model_path": folder, **flags} if stock else launch_args(folder, usual_recipe(name), **flags)
        engine = sglang.Engine(**arguments)
        try:
            report("start on dummy weights", {"seconds": time.perf_counter() - started})
            ready.set()
            turn.wait()
            for measure in measures:
                for case, figures in measure(engine, shape, options):
                    report(case, figures)
                torch.cuda.empty_cache()
        finally:
            engine.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("waves", nargs="+", help="formats or stock, joined by commas")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--distinct", type=int, help="how many layers have trainer weights of their own; saves memory")
    parser.add_argument("--out", type=Path, default=Path("sglang_sync.jsonl"), help="each result is appended")
    parser.add_argument("--profile", action="store_true", help="print where the trainer's side spends its time")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    for wave in options.waves:
        workers = [(name, context.Event(), context.Event()) for name in wave.split(",")]
        processes = [context.Process(target=work, args=(name, options, *events)) for name, *events in workers]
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


if __name__ == "__main__":
    main()
