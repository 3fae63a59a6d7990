"""A vLLM platform on which the PyPI wheel, whose compiled operators all need CUDA, generates on a plain CPU.

No kernel is faked. vLLM's Triton kernels, attention and sampling among them, run under Triton's interpreter, and its
other layers take their own plain PyTorch paths.
"""

import importlib
import os
from types import SimpleNamespace

import qrefit_cpu_sleep
import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import UnspecifiedPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class PlainCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # It binds memory to a NUMA node.

    def is_sleep_mode_available(self):
        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **options):
        if attn_selector_config.use_mla:  # It can be built, but not run.
            return getattr(AttentionBackendEnum, "CPU_MLA", AttentionBackendEnum.TRITON_MLA).get_path()
        return AttentionBackendEnum.TRITON_ATTN.get_path()

    @classmethod
    def register_triton_kernel_overrides(cls):
        """The first call in a worker."""
        from vllm.model_executor.kernels import linear

        # On a CPU these would hand the weights to compiled libraries. Elsewhere they use torch's own matmul.
        for name in ("linear", "utils", "vocab_parallel_embedding"):
            importlib.import_module(f"vllm.model_executor.layers.{name}").current_platform = UnspecifiedPlatform()
        linear._POSSIBLE_MXFP8_KERNELS[cls._enum] = [linear.EmulationMxfp8LinearKernel]
        torch.cuda.get_device_capability = lambda device=None: (8, 0)  # A Triton kernel's tile size goes by it.
        qrefit_cpu_sleep.install()
        # Each replica would ask for a NUMA node of its own.
        importlib.import_module("vllm.v1.worker.cpu_worker").get_worker_memory_nodes = lambda assigned: [0]

    @classmethod
    def check_and_update_config(cls, vllm_config):
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # Its changes are for the sake of OpenMP, and each new process would import vLLM anew.
        vllm_config.parallel_config.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        vllm_config.compilation_config.custom_ops = ["none"]
        if not hasattr(CpuPlatform, "register_triton_kernel_overrides"):  # vLLM 0.24 does not call it.
            cls.register_triton_kernel_overrides()
            # Its sampler calls a function of CUDA's library, which the interpreter lacks.
            sampler = importlib.import_module("vllm.v1.worker.gpu.sample.gumbel")
            sampler.tldevice = SimpleNamespace(log1p=lambda x: sampler.tl.log(1 + x))
