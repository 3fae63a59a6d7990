"""Lets the real megatron-core run on the CPU. Nothing here replaces one of its linears, experts or collectives."""

import contextlib
import os
import sys
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import multi_latent_attention, torch_norm
from megatron.core.transformer.moe import experts, moe_utils


def start(patch):
    timeout = timedelta(minutes=5)
    dist.init_process_group("gloo", os.environ["RENDEZVOUS"], timeout, world_size=2, rank=int(os.environ["RANK"]))
    patch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    patch.setattr(torch.cuda, "current_device", lambda: "cpu")
    patch.setattr(torch.Tensor, "cuda", lambda self, *args, **kwargs: self)
    patch.setattr(tensor_parallel, "get_cuda_rng_tracker", lambda: SimpleNamespace(fork=contextlib.nullcontext))
    patch.setattr(tensor_parallel.random, "_get_all_rng_states", tuple)
    patch.setattr(tensor_parallel.random, "_set_all_rng_states", lambda: None)
    # 0.16 gets these two names wrong when Transformer Engine is missing.
    patch.setattr(moe_utils, "te_general_gemm", None, raising=False)
    patch.setattr(multi_latent_attention, "HAVE_TE", False)
    # Megatron leaves norms under sequence parallelism to Apex.
    patch.setattr(torch_norm.WrappedTorchNorm, "__new__", _norm)
    # A delta net's projections can be built and run without the package that has its recurrence.
    for name, module in list(sys.modules.items()):
        if name.startswith(gated_delta_net.__name__):
            patch.setattr(module, "HAVE_FLA", True, raising=False)

    # One line of PyTorch for each of two CUDA extensions.
    apex = SimpleNamespace(wgrad_gemm_accum_fp32=lambda x, gradient, total: total.add_(gradient.t() @ x))
    patch.setattr(layers, "fused_weight_gradient_mlp_cuda", apex, raising=False)
    patch.setattr(layers, "_grad_accum_fusion_available", True)
    if hasattr(experts, "GroupedMLP"):
        patch.setattr(experts.gg, "grouped_gemm", True)
        patch.setattr(experts.gg, "ops", SimpleNamespace(gmm=_grouped_product))


def _norm(cls, config, hidden_size, eps=1e-5, **_):
    return torch.nn.RMSNorm(hidden_size, eps)


def _grouped_product(x, weights, counts, trans_b):
    return torch.cat([rows @ weight for rows, weight in zip(x.split(counts.tolist()), weights, strict=True)])
