"""Makes vLLM on a CPU believe that it has a Blackwell GPU, so that its real post-processing builds those layouts.

No kernel runs. FlashInfer's permutations are its own code. Its one compiled step, the scale interleave, is replaced
by vLLM's plain PyTorch swizzle, and Marlin's repack by the one of vLLM's tests.
"""

import os
import sys
import types

import torch
from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm, marlin_weights
from vllm.model_executor.layers.quantization.utils.mxfp8_utils import swizzle_mxfp8_scale
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.utils import deep_gemm, flashinfer
from vllm.v1.worker.workspace import init_workspace_manager

from tests.gpu_libraries import flashinfer_functions, provide
from tests.vllm.servers import IS_OLD

SUBMODULES = ("utils", "fused_moe", "fused_moe.core", "fp4_quantization", "quantization.fp4_quantization")
PROBES = ("", "_cutedsl", "_moe", "_trtllm_fused_moe", "_cutlass_fused_moe")


def interleave(scales):
    matrices = scales.view(torch.uint8).reshape(-1, *scales.shape[-2:])
    return torch.cat([swizzle_mxfp8_scale(each, len(each), 32 * each.shape[1]) for each in matrices])


def marlin_repack(packed, size_k, size_n, num_bits):
    codes = (packed[:, None] >> num_bits * torch.arange(32 // num_bits)[:, None]) & (2**num_bits - 1)
    return marlin_weights(codes.flatten(0, 1), size_k, size_n, num_bits, get_weight_perm(num_bits))


def claim_generation(major):
    """As `claim_blackwell`, for a GPU of this generation."""
    claim_blackwell()
    type(current_platform).get_device_capability = classmethod(lambda *_, **__: DeviceCapability(major, 0))
    if major < 10:
        torch.ops._C.mxfp4_experts_quant_supported = torch.ops._C.cutlass_scaled_mm_supports_fp4 = lambda _: False
        for part in ("weights", "scales"):  # These are compiled, so that layout is left out.
            setattr(sys.modules["flashinfer.fused_moe"], f"interleave_moe_{part}_for_sm90_mixed_gemm", lambda x, *_: x)


def claim_deep_gemm(major):
    """As `claim_generation`, with DeepGEMM, whose layout of scales is left out."""
    claim_generation(major)
    platform = type(current_platform)
    platform.support_deep_gemm = classmethod(lambda _: True)
    deep_gemm.has_deep_gemm, deep_gemm._lazy_init = lambda: True, lambda: None
    deep_gemm._deep_gemm_nvcc_path, deep_gemm._nvcc_version = lambda: "nvcc", lambda _: (13, 0)
    deep_gemm._fp8_gemm_nt_impl = deep_gemm._transform_sf_into_required_layout_impl = lambda sf, **_: sf
    deep_gemm.is_deep_gemm_supported.cache_clear()
    deep_gemm.is_deep_gemm_e8m0_used.cache_clear()


def claim_blackwell():
    """Call once the worker has its device, and before the model is built. There is no way back."""
    platform = type(current_platform)
    platform._enum = PlatformEnum.CUDA
    platform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(10, 0))
    platform.supports_fp8 = platform.supports_mx = classmethod(lambda _: True)
    provide("flashinfer", SUBMODULES, flashinfer_functions(interleave))
    if IS_OLD:  # Its latent attention has no back end for a CPU, and looks this one's kernel up as it is built.
        sys.modules["flashinfer.prefill"] = types.SimpleNamespace(trtllm_ragged_attention_deepseek=None)
        os.environ["VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"] = str(4 << 20)
        init_workspace_manager(torch.device("cpu"))
    probes = {f"has_flashinfer{part}" for part in PROBES}
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.model_executor") or module is flashinfer:
            vars(module).update(dict.fromkeys(probes & vars(module).keys(), lambda: True))
    torch.ops._C.mxfp4_experts_quant_supported = torch.ops._C.cutlass_scaled_mm_supports_fp4 = lambda capability: True
    torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda capability: False
    torch.ops._C.silu_and_mul = None  # A dense MLP looks it up as it is built.
    torch.ops._C.gptq_marlin_repack = marlin_repack
    torch.accelerator.current_device_index = lambda: "cpu"
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.cuda.memory.get_allocator_backend = lambda: None
    torch.accelerator.max_memory_allocated = lambda: 0
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
