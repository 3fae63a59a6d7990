"""vLLM's global state allows one model a process, and importing it is slow. So one process imports it, and is forked.

Functions go by name, such as `in_process.cold_load`, so that pytest's own process need not import vLLM.
"""

import concurrent.futures
import multiprocessing
import pkgutil

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.vllm.in_process", "tests.vllm.tiny_models", "tests.vllm.as_targets"])


def call(function, *args):
    return pkgutil.resolve_name(f"tests.vllm.{function}")(*args)


def run(function, *args):
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=CONTEXT) as pool:
        return pool.submit(call, function, *args).result(timeout=600)
