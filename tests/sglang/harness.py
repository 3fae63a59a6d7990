"""Keywords that make a small engine of the installed SGLang."""

import importlib.metadata

from packaging.version import Version

VERSION = importlib.metadata.version("sglang")
OLD = VERSION.startswith("0.")


def since(version):
    return Version(VERSION) >= Version(version)


SMALL = {
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "skip_server_warmup": True,
    "max_total_tokens": 2048,
    "context_length": 512,
}
# The tiny multimodal models have no image processor.
TEXT_ONLY = {"enable_multimodal": False} if OLD else {"disable_multimodal": True}


def cpu_flags(**overrides):
    graphs = ["disable_decode_cuda_graph", "disable_prefill_cuda_graph"] if since("0.5.14") else ["disable_cuda_graph"]
    flags = {"device": "cpu", "attention_backend": "torch_native", "disable_overlap_schedule": True}
    return SMALL | flags | {"max_running_requests": 8} | dict.fromkeys(graphs, True) | overrides


def gpu_flags(**overrides):
    """Decoding replays a CUDA graph, and several such engines share one GPU."""
    if not since("0.5.14"):
        graphs = {"cuda_graph_bs": [4], "disable_piecewise_cuda_graph": True}
    else:
        graphs = {"cuda_graph_bs_decode": [4], "disable_prefill_cuda_graph": True}
    flags = {"attention_backend": "triton", "mem_fraction_static": 0.5, "max_running_requests": 4}
    return SMALL | flags | graphs | overrides
