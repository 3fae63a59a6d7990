"""Makes SGLang on a CPU believe that it has a GPU, so that its real post-processing builds that GPU's layouts.

No kernel runs. FlashInfer's permutations are its own code, read from its wheel. Four compiled steps are replaced by
SGLang's plain ones: DeepGEMM's scale packing, FlashInfer's scale interleave, Marlin's repack, and per-tensor FP8.
"""

import importlib
import sys
from types import SimpleNamespace

import torch

from tests.gpu_libraries import flashinfer_functions, provide

QUANTIZATION = "sglang.srt.layers.quantization"
PATCHED = (QUANTIZATION, "sglang.srt.layers.deep_gemm_wrapper", "sglang.srt.models.deepseek_common.deepseek_weight")


def interleave(scales):
    from sglang.srt.layers.quantization.utils import swizzle_blockscale

    return swizzle_blockscale(scales.view(torch.float8_e4m3fn)).view(torch.uint8).flatten()


def deep_gemm_functions():
    from sglang.srt.layers.quantization.fp8_utils import (
        _get_mn_major_tma_aligned_packed_ue8m0_tensor_torch_impl as pack,
    )

    def align(size, multiple):
        return -(-size // multiple) * multiple

    return {
        "align": align,
        "get_tma_aligned_size": lambda size, element_size: align(size, 16 // element_size),
        "get_mn_major_tma_aligned_packed_ue8m0_tensor": pack,
        "transform_sf_into_required_layout": lambda scales, **_: pack(scales),
    }


def marlin_repack(b_q_weight, perm, size_k, size_n, num_bits):
    from sglang.test.test_marlin_utils import get_weight_perm, marlin_weights

    codes = (b_q_weight[:, None] >> 4 * torch.arange(8)[:, None]) & 15
    return marlin_weights(codes.flatten(0, 1), size_k, size_n, 4, get_weight_perm(4))


def claim(capability):
    """Call once SGLang's arguments are resolved, and before the model is built. There is no way back."""
    from sglang.srt.configs import update_config

    for name in ("mxfp4", "marlin_utils_fp4", "modelopt_quant", "compressed_tensors.compressed_tensors"):
        importlib.import_module(f"{QUANTIZATION}.{name}")
    trtllm = importlib.import_module("sglang.srt.layers.moe.moe_runner.flashinfer_trtllm")
    importlib.import_module("sglang.srt.models.deepseek_v2")
    flashinfer = flashinfer_functions(interleave)
    provide("flashinfer", ("utils", "fused_moe", "fused_moe.core", "fp4_quantization"), flashinfer)
    provide("deep_gemm", ("utils", "utils.layout"), deep_gemm_functions())
    for name in ("mxfp4", "modelopt_quant"):  # These import it at their top, or carry on without.
        vars(sys.modules[f"{QUANTIZATION}.{name}"]).update({k: v for k, v in flashinfer.items() if callable(v)})

    blackwell = capability[0] == 10
    facts = {
        "_is_cpu": False,
        "_is_cuda": True,
        "ENABLE_JIT_DEEPGEMM": True,
        "DEEPGEMM_BLACKWELL": blackwell,
        "DEEPGEMM_SCALE_UE8M0": blackwell,
    }
    answers = {
        "is_blackwell_supported": blackwell,
        "is_sm100_supported": blackwell,
        "is_sm90_supported": not blackwell,
        "is_flashinfer_available": True,
        "cutlass_fp8_supported": True,
        "can_auto_enable_marlin_fp8": False,
        "get_device_capability": capability,
        "update_deep_gemm_config": None,
    }
    facts |= {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    for name, module in list(sys.modules.items()):
        if name.startswith(PATCHED):
            vars(module).update({key: value for key, value in facts.items() if key in vars(module)})
    if override_platform := getattr(sys.modules.get("sglang.srt.runtime_context"), "override_platform", None):
        override_platform(is_blackwell=blackwell, is_sm100=blackwell, is_sm90=not blackwell).install()
    update_config.may_get_weight_block_size = lambda *_: None  # The CPU's padding knows only square blocks.
    trtllm.reserve_trtllm_mxfp4_moe_workspace = lambda **_: None  # Scratch memory, sized by a compiled function.
    fp8_utils = sys.modules[f"{QUANTIZATION}.fp8_utils"]
    # Some releases ask this as they choose a kernel.
    vars(fp8_utils).setdefault("_raw_flashinfer_mm_mxfp8", SimpleNamespace(is_backend_supported=lambda *_: False))
    fp8_utils.scaled_fp8_quant = fp8_utils.input_to_float8
    scheme_config = sys.modules[f"{QUANTIZATION}.compressed_tensors.compressed_tensors"].CompressedTensorsConfig
    scheme_config._check_scheme_supported = lambda _, needed, error=True: needed <= 10 * capability[0] + capability[1]
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.srt.") and name.endswith(
            ("gptq", "gptq_kernels", "wNa16", "wNa16_moe", "marlin_utils_fp4")
        ):
            vars(module).update(gptq_marlin_repack=marlin_repack, marlin_make_workspace=lambda *_: torch.zeros(8).int())
    torch.Tensor.cuda = lambda self, *_, **__: self


def without_deepep():
    """Its dispatcher holds no weights, and asks for its library. The layers around it are SGLang's own."""
    dispatchers = importlib.import_module("sglang.srt.layers.moe.token_dispatcher.deepep")
    dispatchers.use_deepep = True
