"""SGLang's real model, loader and post-processing with no server. Its global state allows one model a process."""

import concurrent.futures
import contextlib
import importlib
import multiprocessing
import os
import tempfile
from unittest import mock

from qrefit._transaction import LocalEngine
from tests.sglang import gpu_claims
from tests.sglang.harness import OLD, cpu_flags, since

BENCH = f"sglang.benchmark.{'one' if OLD else 'model'}_batch" if since("0.5.14") else "sglang.bench_one_batch"
PRELOADED = [BENCH, "sglang.srt.entrypoints.http_server", "pytest", "qrefit._link", "qrefit._manifest"]
PRELOADED += [f"sglang.srt.models.{name}" for name in ("registry", "qwen3_moe", "qwen3_5", "deepseek_v2")]
PRELOADED += ["transformers.modeling_utils", "transformers.models.qwen3_moe.modeling_qwen3_moe"]


def forks():
    """Its processes are forks of one that has only imported SGLang."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    return context


def fork_engines():
    """Has an engine that this process starts fork its own."""
    import qrefit_cpu_shim

    os.environ["QREFIT_TEST_FORK"] = "1"
    qrefit_cpu_shim.fork_engines()


@contextlib.contextmanager
def children():
    """Yields `run(function, *args)`, which calls it in a fresh fork."""

    def run(function, *args):
        with concurrent.futures.ProcessPoolExecutor(1, mp_context=forks()) as pool:
            return pool.submit(function, *args).result(timeout=300)

    yield run  # The process that is forked serves later modules too, and ends with this one.


class Loaded(Exception):
    """Ends the start before the caches and attention back ends, which need kernels."""


def load_runner(arguments, capability=None):
    """A ModelRunner that has loaded its model. `arguments` are the engine's; `capability` is the GPU to claim."""
    from sglang.srt.server_args import ServerArgs

    with tempfile.TemporaryDirectory() as folder:
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
        # For models with sparse attention, SGLang asks the GPU itself as it resolves its arguments.
        with mock.patch("torch.cuda.get_device_capability", return_value=capability):
            server_args = ServerArgs(**cpu_flags(**arguments))
            getattr(server_args, "resolve_once", lambda: None)()
        return _load(server_args, capability)


def _load(server_args, capability):
    """What each release's own benchmark does before it loads a model."""
    from sglang.srt.server_args import PortArgs

    bench = importlib.import_module(BENCH)
    if publishes := hasattr(bench, "publish"):
        ranks = {"ranks": bench.SpawnRanks(world_rank=0, gpu_id=0)} if hasattr(bench, "SpawnRanks") else {}
        bench.publish(server_args, role="scheduler", **ranks)
    getattr(bench, "initialize_bf16_gemm_config", lambda: None)()  # On Blackwell this would import CUDA.
    if capability:
        gpu_claims.claim(capability)
    for kind in ("moe", "fp8_gemm", "fp4_gemm"):
        getattr(bench, f"initialize_{kind}_config")(*() if publishes else [server_args])
    next_step = "alloc_memory_pool" if hasattr(bench.ModelRunner, "alloc_memory_pool") else "init_memory_pool"
    return _until_loaded(bench, next_step, server_args, PortArgs.init_new(server_args))


def _until_loaded(bench, next_step, server_args, ports):
    def stop(runner, *_, **__):
        raise Loaded(runner)

    setattr(bench.ModelRunner, next_step, stop)
    try:
        bench.load_model(server_args, ports, 0, 0)
    except Loaded as loaded:
        return loaded.args[0]
    raise AssertionError(f"SGLang never reached {next_step}")


def load_engine(arguments, capability=None):
    """The same under the plugin's hooks, with an engine that `connect` accepts."""
    from sglang.srt.plugins import load_plugins

    from qrefit.engines.sglang._plugin.worker import worker_of

    load_plugins()
    runner = load_runner(arguments, capability)
    return runner, LocalEngine(worker_of(runner.model).receiver)
