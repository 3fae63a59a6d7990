"""A whole sync into real SGLang with CUDA graphs, beside stock SGLang fed by verl's FP8 kernel.

    python benchmarks/sglang_sync.py stock,fp8:sync:staged mxfp4,nvfp4,int4 --out results.jsonl

Each argument is a wave: its engines start together, and then take turns on the GPU. Trainer and engine share it.
A format may name what to measure, as in fp8:sync:stacked:buckets:host:staged:traffic, or stock:sync:traffic.
`traffic` is the tokens that running requests lose to one sync: how much longer a batch takes, times its rate.
Stock gets its best case: no gather, no HTTP, one cache flush a sync. It needs SGLang 1.0.1 and verl 0.9.1.
"""

import asyncio
import functools
import statistics
import time
from collections import deque
from contextlib import contextmanager

import torch
from whole_sync import DEVICE, NEAR, ON_GPU, main, quantized_by_verl, recipe_of

import qrefit
from qrefit._bench.delta import one_step_apart
from qrefit._bench.sync import REST_SECONDS
from qrefit._selftest.model import small_engine
from qrefit.engines.sglang import launch_args

BUCKET_BYTES = 2 << 30
REQUESTS, PROMPT_TOKENS, NEW_TOKENS = (32, 64, 256) if ON_GPU else (4, 8, 200)


def stock_update(engine, weights, flattened):
    from sglang.srt.utils import MultiprocessingSerializer
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    def send(pairs):
        if not flattened:
            return engine.update_weights_from_tensor(pairs, flush_cache=False)
        flat = FlattenedTensorBucket(named_tensors=pairs)
        fields = {"flattened_tensor": flat.flattened_tensor, "metadata": flat.metadata}
        payload = [MultiprocessingSerializer.serialize(fields)]
        return engine.update_weights_from_tensor(payload, load_format="flattened_bucket", flush_cache=False)

    replies, pairs, size = [engine.begin_weight_update()], [], 0
    for quantized in quantized_by_verl(weights):
        pairs += quantized
        size += quantized[0][1].nbytes
        if size >= BUCKET_BYTES:
            replies.append(send(pairs))
            pairs, size = [], 0
    replies += [send(pairs), engine.end_weight_update()]
    assert all(reply[0] for reply in replies) and engine.flush_cache().success, replies


def stock_sync(engine, weights, flattened):
    torch.get_device_module(DEVICE).synchronize()
    time.sleep(REST_SECONDS)
    started = time.perf_counter()
    stock_update(engine, weights, flattened)
    return time.perf_counter() - started


def measure_stock(engine, shape, options):
    weights = shape.weights(DEVICE, stacked=False)
    first = stock_sync(engine, weights, flattened=True)
    flattened = [stock_sync(engine, weights, flattened=True) for _ in range(3)]
    yield "flattened_bucket", {"first_seconds": first, "seconds": statistics.median(flattened), "all": flattened}
    yield "list", {"seconds": stock_sync(engine, weights, flattened=False)}


def batch_seconds(engine, sync=None, after=0.0):
    """How long a batch of requests takes, with a sync that starts `after` so many seconds."""
    prompts = torch.randint(3, 4096, (REQUESTS, PROMPT_TOKENS)).tolist()
    sampling = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}
    started = time.perf_counter()
    batch = engine.loop.create_task(engine.async_generate(input_ids=prompts, sampling_params=sampling))
    if sync:
        engine.loop.run_until_complete(asyncio.sleep(after))
        sync()
        assert not batch.done(), "The batch ended before the sync did, which would hide a part of the loss."
    replies = engine.loop.run_until_complete(batch)
    assert [reply["meta_info"]["completion_tokens"] for reply in replies] == [NEW_TOKENS] * REQUESTS
    return time.perf_counter() - started


def tokens_lost(engine, sync, repeats):
    """Batches with and without a sync take turns. The first of each warms up."""
    sync()
    after = min(batch_seconds(engine), batch_seconds(engine)) / 4
    pairs = [(batch_seconds(engine, sync, after), batch_seconds(engine)) for _ in range(repeats + 1)][1:]
    rate = REQUESTS * NEW_TOKENS / statistics.median(undisturbed for _, undisturbed in pairs)
    lost = sorted((disturbed - undisturbed) * rate for disturbed, undisturbed in pairs)
    return {"tokens_per_second": rate, "tokens_lost": statistics.median(lost), "all": lost}


def measure_traffic(engine, shape, options):
    """As under stock, the requests are prefilled again and go on."""
    versions = deque(one_step_apart(shape, DEVICE))

    def sync(link):
        versions.rotate()  # A staged sync rebuilds only what has changed.
        link.sync(versions[0])

    modes = {"plain": {"rollback_on": NEAR}, "staged": {"staged": True, "image_on": NEAR}}
    for name, mode in modes.items():
        with qrefit.connect(engine, in_flight="continue", **mode) as link:
            figures = tokens_lost(engine, functools.partial(sync, link), 5)
            yield f"traffic, {name}", figures | {"differing": link.verify(versions[0])}


def paused_stock_update(engine, weights):
    from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput

    run, manager = engine.loop.run_until_complete, engine.tokenizer_manager
    run(manager.pause_generation(PauseGenerationReqInput(mode="retract")))
    stock_update(engine, weights, flattened=True)
    run(manager.continue_generation(ContinueGenerationReqInput()))


def measure_stock_traffic(engine, shape, options):
    sync = functools.partial(paused_stock_update, engine, shape.weights(DEVICE, stacked=False))
    yield "traffic", tokens_lost(engine, sync, 3)


@contextmanager
def running(name, folder, parts):
    import sglang
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

    # The fraction is only an upper bound: max_total_tokens sizes the cache.
    flags = small_engine(cpu=not ON_GPU) | {"load_format": "dummy", "mem_fraction_static": 0.95}
    if "traffic" in parts:
        flags |= {"max_running_requests": REQUESTS, "max_total_tokens": 1024 * REQUESTS}
        flags |= {"cuda_graph_bs_decode": [REQUESTS]} if ON_GPU else {}
    arguments = {"model_path": folder, **flags} if name == "stock" else launch_args(folder, recipe_of(name), **flags)
    engine = sglang.Engine(**arguments)
    try:
        if name == "stock" and ON_GPU:
            monkey_patch_torch_reductions()
        yield engine
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(__doc__, running, {"traffic": measure_traffic}, {"sync": measure_stock, "traffic": measure_stock_traffic})
