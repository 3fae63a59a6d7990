"""A whole sync into real SGLang with CUDA graphs, beside stock SGLang fed by verl's FP8 kernel.

    python benchmarks/sglang_sync.py stock,int4,fp8:sync:staged:host mxfp4,nvfp4 --out results.jsonl

Each argument is a wave: its engines start together, and then take turns on the GPU. Trainer and engine share it.
A format may name what to measure, as in fp8:sync:host:staged.
Stock gets its best case: no gather, no HTTP, one cache flush a sync. It needs SGLang 1.0.1 and verl 0.9.1.
"""

import statistics
import time
from contextlib import contextmanager

import torch
from whole_sync import main, quantized_by_verl

from qrefit._bench.model import usual_recipe
from qrefit._bench.sync import REST_SECONDS
from qrefit._selftest.model import small_engine
from qrefit.engines.sglang import launch_args

BUCKET_BYTES = 2 << 30


def stock_sync(engine, weights, flattened):
    from sglang.srt.utils import MultiprocessingSerializer
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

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
    for quantized in quantized_by_verl(weights):
        pairs += quantized
        size += quantized[0][1].nbytes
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


@contextmanager
def running(name, folder):
    import sglang

    # The fraction is only an upper bound: max_total_tokens sizes the cache.
    flags = small_engine(cpu=False) | {"load_format": "dummy", "mem_fraction_static": 0.95}
    arguments = {"model_path": folder, **flags} if name == "stock" else launch_args(folder, usual_recipe(name), **flags)
    engine = sglang.Engine(**arguments)
    try:
        yield engine
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(__doc__, running, measure_stock)
