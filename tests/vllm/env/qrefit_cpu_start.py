"""What every interpreter of the test environment does first. `setup.sh` sees to that."""

import os
import sys

ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_CI_ENV": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def install():
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # With this, vLLM keeps Triton although it has no driver.
    sys.dont_write_bytecode = False  # Without cached bytecode, most of a start is compiling.


def platform():
    """vLLM's entry point."""
    return "qrefit_cpu_platform.PlainCpu"
