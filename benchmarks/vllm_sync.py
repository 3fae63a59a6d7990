"""A whole sync into real vLLM with CUDA graphs, beside vLLM's own reload fed by verl's FP8 kernel.

    python benchmarks/vllm_sync.py stock-direct,stock-layerwise,fp8 nvfp4,mxfp4 --out results.jsonl

The arguments are as for sglang_sync.py, and stock names its VLLM_RELOAD_MODE. Stock gets its best case: its worker is
in the trainer's process, so nothing is sent. qrefit's is in another. It needs vLLM 0.35.0 and verl 0.9.1.
"""

import itertools
import os
import statistics
import time
from contextlib import contextmanager

import torch
from whole_sync import main, quantized_by_verl, recipe_of, trainer_weights

from qrefit._bench.sync import REST_SECONDS
from qrefit._selftest.on_vllm import OnVllm
from qrefit.engines.vllm import launch_args


def stock_sync(llm, weights):
    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    started, pairs = time.perf_counter(), itertools.chain.from_iterable(quantized_by_verl(weights))
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": pairs})
    assert llm.reset_prefix_cache()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def measure_stock(llm, shape, options):
    weights = trainer_weights(shape, options, stacked=False)
    first, *later = (stock_sync(llm, weights) for _ in range(4))
    yield "reload_weights", {"first_seconds": first, "seconds": statistics.median(later), "all": later}


@contextmanager
def running(name, folder, parts):
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # Asking for a GPU has made this process unfit to fork.
    if mode := name.partition("stock-")[2]:
        # As under qrefit, DeepGEMM takes the scales as they come.
        os.environ.update(VLLM_RELOAD_MODE=mode, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_DEEP_GEMM_E8M0="0")
    import vllm

    flags = OnVllm().small(cpu=False) | {"load_format": "dummy", "attention_backend": "TRITON_ATTN"}
    flags["kernel_config"] = {"enable_jit_warmup": False}
    llm = vllm.LLM(**({"model": folder, **flags} if mode else launch_args(folder, recipe_of(name), **flags)))
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(__doc__, running, {}, {"sync": measure_stock})
