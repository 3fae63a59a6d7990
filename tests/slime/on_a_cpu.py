"""Lets slime's and miles's own actors run on a CPU, and without Ray's processes. Nothing here touches qrefit."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import operator
import sys
from types import ModuleType, SimpleNamespace

import ray
import requests
import torch
import torch.nn.functional as F
from torch import nn


class MemorySaver:
    """`torch_memory_saver`, which needs a GPU. What is paused holds NaN."""

    def __init__(self):
        self.tensors, self._saved = [], []

    def pause(self, tag=None):
        self._saved = [tensor.detach().clone() for tensor in self.tensors]
        for tensor in self.tensors:
            tensor.data.fill_(torch.nan)

    def resume(self, tag=None):
        for tensor, saved in zip(self.tensors, self._saved, strict=True):
            tensor.data.copy_(saved)

    def region(self, **_):
        return contextlib.nullcontext()

    disable = region


MEMORY = MemorySaver()
_REQUEST = requests.Session.request


class Handle:
    """A Ray actor's handle, for an object in this process."""

    def __init__(self, actor):
        self.actor = actor

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return SimpleNamespace(remote=getattr(self.actor, name))


def _module(name, **names):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(names)


def before_imports(name):
    """In the driver, whose forks are the engines and the ranks."""
    ray.get, ray.put, ray.get_gpu_ids = lambda value: value, lambda value: value, lambda: [0]
    _module("torch_memory_saver", torch_memory_saver=MEMORY)
    if name == "miles":
        # SGLang 1.0 lacks the first two, and the third imports from miles's own build.
        argparse.Namespace.sglang_enable_dp_attention = False
        _module("sglang.srt.entrypoints.openai.encoding_dsv4")
        _module("miles.backends.megatron_utils.update_weight.update_weight_from_distributed.p2p", UpdateWeightP2P=None)
    else:
        from slime.utils import accelerator

        class Host(accelerator.CUDAAccelerator):
            device_type = "cpu"

            def is_available(self):
                return True

            def current_device(self):
                return "cpu"

            def device_name(self, index=None):
                return "cpu"

        accelerator.set_accelerator(Host())
    importlib.import_module("megatron.training.arguments").get_device_arch_version = lambda: 9


def engine_class(name, key):
    """The framework's own. Neither knows SGLang 1.0, whose `ServerArgs` is no dataclass, and which asks for a key."""
    module = importlib.import_module(f"{name}.backends.sglang_utils.sglang_engine")
    if not dataclasses.is_dataclass(module.ServerArgs):
        fields = [SimpleNamespace(name=field) for field in inspect.signature(module.ServerArgs).parameters]
        module.dataclasses = SimpleNamespace(fields=lambda _: fields)
        requests.Session.request = lambda *args, **kwargs: _REQUEST(
            *args, **kwargs | {"headers": {"Authorization": f"Bearer {key}"}}
        )
    return module.SGLangEngine


class _OnTheHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):  # Megatron's optimizer goes by this.
            return result.replace("torch.", "torch.cuda.")
        return result


def start_rank(name):
    from megatron.core import tensor_parallel
    from megatron.core.transformer import torch_norm
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    _OnTheHost().__enter__()
    stream = SimpleNamespace(wait_stream=lambda _: None, record_event=lambda: stream, synchronize=lambda: None)
    for each in ("set_device", "synchronize", "empty_cache", "ipc_collect"):
        setattr(torch.cuda, each, lambda *_, **__: None)
    torch.cuda.current_device, torch.cuda.mem_get_info = lambda: "cpu", lambda _=None: (1 << 40, 1 << 40)
    torch.cuda.memory_allocated = torch.cuda.memory_reserved = lambda _=None: 0
    torch.cuda.Stream = torch.cuda.current_stream = lambda *_, **__: stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.Tensor.cuda, torch._C._host_emptyCache = lambda self, *_, **__: self, lambda: None
    tensor_parallel.model_parallel_cuda_manual_seed = lambda *_: None
    tensor_parallel.get_cuda_rng_tracker = lambda: SimpleNamespace(fork=contextlib.nullcontext)
    moe_utils.te_general_gemm = None
    token_dispatcher.maybe_move_tensor_to_cpu = lambda x, as_numpy=False, **_: (
        x.numpy() if as_numpy and torch.is_tensor(x) else x
    )
    torch_norm.WrappedTorchNorm.__new__ = lambda _, config, hidden_size, eps, **__: _norm(config, hidden_size)
    groups = importlib.import_module(f"{name}.utils.reloadable_process_group").ReloadableProcessGroup
    for each in ("reduce_scatter_single", "all_gather_single", "all_to_all_single"):  # Newer than their PyTorch.
        setattr(groups, each, property(operator.attrgetter(f"group.{each}")))
    initialize = importlib.import_module(f"{name}.backends.megatron_utils.initialize")
    initialize.np = SimpleNamespace(__version__="1.", random=initialize.np.random)
    for module in ("model", "actor"):  # Policy and reference start from the same random weights.
        importlib.import_module(f"{name}.backends.megatron_utils.{module}").load_checkpoint = lambda *_, **__: (0, 0)


# The frameworks' converters know only the names of Transformer Engine's parameters, so the layers below have those.


def _norm(config, size):
    norm = nn.RMSNorm(size, config.layernorm_epsilon)
    norm.weight.sequence_parallel = config.sequence_parallel
    return norm


def _normalizing_linear(inputs, outputs, **options):
    from megatron.core.tensor_parallel import ColumnParallelLinear

    linear, config = ColumnParallelLinear(inputs, outputs, **options), options["config"]
    linear.layer_norm_weight = _norm(config, inputs).weight
    linear.register_forward_pre_hook(
        lambda self, x: F.rms_norm(x[0], [inputs], self.layer_norm_weight, config.layernorm_epsilon)
    )
    return linear


class TEGroupedLinear(nn.Module):
    __module__ = "megatron.core.extensions.transformer_engine"

    def __init__(self, count, inputs, outputs, *, config, pg_collection, **_):
        super().__init__()
        self.config, self.num_gemms, self._tp_group = config, count, pg_collection.expt_tp
        generator = torch.Generator().manual_seed(inputs + pg_collection.ep.rank())
        for index in range(count):
            weight = torch.randn(outputs, inputs, generator=generator) * config.init_method_std
            self.register_parameter(f"weight{index}", nn.Parameter(weight.to(config.params_dtype)))
            getattr(self, f"weight{index}").allreduce = config.expert_model_parallel_size == 1

    def forward(self, x, counts):
        weights = [getattr(self, f"weight{index}") for index in range(self.num_gemms)]
        return torch.cat([F.linear(*pair) for pair in zip(x.split(counts), weights, strict=True)]), None


class _PackedAttention(nn.Module):
    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, *_, packed_seq_params, **__):
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        sequences = zip(*(each.transpose(0, 1).split(lengths, 1) for each in (query, key, value)), strict=True)
        outputs = [F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in sequences]
        return torch.cat(outputs, 1).transpose(0, 1)


def layer_spec(args, config, vp_stage):
    """The job's --spec."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.mlp import MLPSubmodules
    from megatron.core.transformer.moe.experts import TEGroupedMLP
    from megatron.core.transformer.spec_utils import ModuleSpec

    class Normalizing:
        def __new__(cls, *args, **options):
            return _normalizing_linear(*args, **options)

    spec = get_gpt_layer_local_spec(args.num_experts, qk_layernorm=True, normalization="RMSNorm")
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm, attention.linear_qkv, attention.core_attention = IdentityOp, Normalizing, _PackedAttention
    linears = MLPSubmodules(linear_fc1=TEGroupedLinear, linear_fc2=TEGroupedLinear)
    layer.mlp.submodules.experts = ModuleSpec(TEGroupedMLP, submodules=linears)
    return spec
