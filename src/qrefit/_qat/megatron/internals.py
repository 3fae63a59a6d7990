"""Everything that depends on the private names of Megatron-Core (0.16 to 0.21) and of Transformer Engine.

Classes are known by their names, so that neither package is imported for a model that does not use it.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from qrefit._errors import QrefitError
from qrefit._manifest import naming

# The classes whose own `forward` is known to read its weights as attributes, and to do nothing else with them.
_NORMALIZING = "TELayerNormColumnParallelLinear"
_LINEARS = ("ColumnParallelLinear", "RowParallelLinear", "TELinear", _NORMALIZING)
_GROUPED = "TEGroupedLinear"
_STACKED = "GroupedMLP"
# The classes that are known to call their linears, and the role of each. Fused variants read the weights themselves.
_MLP = {"linear_fc1": "gate_up", "linear_fc2": "down"}
_ROLES = {
    "SelfAttention": {"linear_qkv": "qkv", "linear_proj": "o"},
    "MLASelfAttention": {
        "linear_q_proj": "q",
        "linear_q_down_proj": "q_a",
        "linear_q_up_proj": "q_b",
        "linear_kv_down_proj": "kv_a",
        "linear_kv_up_proj": "kv_b",
        "linear_proj": "o",
    },
    "GatedDeltaNet": {"in_proj": "delta_in", "out_proj": "delta_out"},
    "MLP": _MLP,
    "SharedExpertMLP": _MLP,
    "TEGroupedMLP": _MLP,
}
_REFUSED_SETTINGS = {
    "would quantize the rounded weights again": ("fp8", "fp4", "use_kitchen"),
    "reads weights without calling their modules": (
        "use_transformer_engine_op_fuser",
        "use_fused_mla_q_uproj",
        "moe_megakernel_backend",
        "cache_mla_latents",
    ),
    "replays what was captured, whatever QAT's scales are now": (
        "cuda_graph_impl",
        "enable_cuda_graph",
        "external_cuda_graph",
    ),
}
_OTHER_LAYOUTS = (
    "moe_single_grouped_weight",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
    "moe_virtual_expert_load_balance",
)
# In the legacy grouped experts, the step between the two products.
STACKED_ACTIVATION = "activation_func_with_probs"
# A weight, and the ranks that share its rows.
_Split = tuple[torch.Tensor, Any]


@dataclass(frozen=True, eq=False)
class Linear:
    """One projection as this rank holds it: a matrix, or one matrix for each of several experts."""

    path: str
    parent: Any
    key: str
    module: Any
    attributes: tuple[str, ...]
    role: str
    block: str  # "attention", "mlp", "shared", "gated_shared" or "experts".
    group: Any  # The ranks over which it is split, or None.
    experts: Any = None  # The module that holds all of this rank's routed experts.
    numbers: tuple[int, ...] = (0,)  # Those of its experts, in the whole model.

    @property
    def config(self) -> Any:
        return self.module.config

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def is_stacked(self) -> bool:
        return self.module is self.experts

    @property
    def normalizes(self) -> bool:
        """Whether the module normalizes its input before it multiplies."""
        return _runs_as(self.module) == _NORMALIZING

    def masters(self) -> list[torch.Tensor]:
        """Looked up at each use, since wrappers and checkpoint loaders may put other parameters in their place."""
        if self.parent._modules[self.key] is not self.module:
            raise QrefitError(
                f"{self.path} was wrapped in a {type(self.parent._modules[self.key]).__name__} after enable_qat, and "
                "QAT cannot merge what that adds. Train this layer without adapters, or add it to `ignore`."
            )
        masters = [self.module._parameters[name] for name in self.attributes]
        if type(masters[0]) is not nn.Parameter or hasattr(masters[0], "__fsdp_param__"):
            raise QrefitError(
                f"The weight of {self.path}, a {type(masters[0]).__name__}, is sharded or quantized by something "
                "else. Use Megatron's DistributedDataParallel, with or without the distributed optimizer, not FSDP."
            )
        return masters

    def bias_masters(self) -> list[torch.Tensor | None]:
        """The bias that goes with each of `masters`."""
        return [self.module._parameters.get(name.replace("weight", "bias")) for name in self.attributes]

    def matrices(self, weight: torch.Tensor) -> torch.Tensor:
        """A view of one parameter as `[count, outputs, inputs]`."""
        if not self.is_stacked:
            return weight[None]
        count, hidden = self.module.num_local_experts, self.config.hidden_size
        return weight.view((count, hidden, -1) if self.role == "gate_up" else (count, -1, hidden)).mT

    def local_shape(self) -> torch.Size:
        """That of `matrices`. It needs no storage, which a trainer may have offloaded."""
        return self.matrices(torch.empty(self.masters()[0].shape, device="meta")).shape

    def stored(self, matrices: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """The inverse of `matrices`."""
        return (matrices.mT if self.is_stacked else matrices).reshape(shape)


def is_megatron(model: object) -> bool:
    """Whether this is a Megatron-Core model in any wrappers, or a list of such chunks."""
    return "megatron.core" in sys.modules and any(
        _kind(module) for chunk in chunks_of(model) if isinstance(chunk, nn.Module) for module in chunk.modules()
    )


def chunks_of(model: Any) -> list[Any]:
    return list(model) if isinstance(model, list | tuple) else [model]


def unwrapped(chunk: nn.Module) -> nn.Module:
    while (inner := chunk._modules.get("module")) is not None:
        chunk = inner
    return chunk


def layers(module: Any, path: str = "", listed: bool = False) -> Iterator[tuple[int, str, Any]]:
    """The language model's layers, each with its index in the whole model and its path in this chunk."""
    if getattr(module, "layer_number", None) and (listed or hasattr(module, "self_attention")):
        yield module.layer_number - 1, path, module
        return
    for key, child in module.named_children():
        if key != "mtp" and naming.judge(key, ())[1] != naming.TOWER:
            yield from layers(child, _joined(path, key), isinstance(module, nn.ModuleList))


def linears(layer: Any, path: str) -> Iterator[Linear]:
    """The projections of a layer that QAT can cover."""
    yield from _children(getattr(layer, "self_attention", None), _joined(path, "self_attention"), "attention")
    mlp, path = getattr(layer, "mlp", None), _joined(path, "mlp")
    if mlp is None or _kind(mlp) != "MoELayer":
        yield from _children(mlp, path, "mlp")
        return
    shared, experts = mlp.shared_experts, mlp.experts
    gated = getattr(shared, "use_shared_expert_gate", False)
    yield from _children(shared, f"{path}.shared_experts", "gated_shared" if gated else "shared")
    path, numbers = f"{path}.experts", tuple(mlp.local_expert_indices)
    if _kind(experts) == "SequentialMLP":
        for index, expert in enumerate(experts.local_experts):
            yield from _children(expert, f"{path}.local_experts.{index}", "experts", experts, (numbers[index],))
    elif _runs_as(experts) == _STACKED:
        for name, role in (("weight1", "gate_up"), ("weight2", "down")):
            group = experts.tp_group
            yield Linear(f"{path}.{name}", mlp, "experts", experts, (name,), role, "experts", group, experts, numbers)
    else:
        yield from _children(experts, path, "experts", experts, numbers)


def _children(
    parent: Any, path: str, block: str, experts: Any = None, numbers: tuple[int, ...] = (0,)
) -> Iterator[Linear]:
    for key, role in _ROLES.get(_kind(parent), {}).items():
        module = parent._modules.get(key)
        runs_as = _runs_as(module)
        if runs_as not in (*_LINEARS, _GROUPED) or getattr(module, "te_quant_params", None) is not None:
            continue
        names = tuple(f"weight{index}" for index in range(module.num_gemms)) if runs_as == _GROUPED else ("weight",)
        if all(module._parameters.get(name) is not None for name in names):
            yield Linear(f"{path}.{key}", parent, key, module, names, role, block, _group(module), experts, numbers)


def _group(module: Any) -> Any:
    if _kind(module) == "TELinear":
        return None  # Every rank has all of it.
    # For experts, Transformer Engine's own `tp_group` is None however they are split.
    return module._tp_group if _kind(module).startswith("TE") else module.tp_group


def others(layer: Any, path: str, covered: Sequence[Linear]) -> Iterator[tuple[str, str]]:
    """The path of each module in a layer that has a projection besides these, and what it is."""
    known = {linear.module for linear in covered}
    for name, module in layer.named_modules():
        own = module.named_parameters(recurse=False)
        if module not in known and any(value.ndim == 2 and key != "gate_weight" for key, value in own):
            parent = layer.get_submodule(name.rpartition(".")[0])
            if not naming.is_router(f"{name}."):
                yield _joined(path, name), f"a {type(module).__name__} in a {type(parent).__name__}"


def find(module: Any, path: str) -> Any:
    """The module or tensor at a dotted path, or None."""
    for key in path.split("."):
        module = getattr(module, key, None)
    return module


def draft_layers(model: Any) -> Iterator[tuple[int, str, Any, Any]]:
    """Each depth of multi-token prediction in this chunk: its index, its path, its module and the layer in that."""
    for place, depth in enumerate(find(model, "mtp.layers") or ()):
        key = "mtp_model_layer" if hasattr(depth, "mtp_model_layer") else "transformer_layer"
        yield depth.layer_number - 1, f"mtp.layers.{place}.{key}", depth, getattr(depth, key)


def weight_and_group(linear: Any) -> tuple[torch.Tensor, Any]:
    return linear.weight, _group(linear)


def stored_tensors(model: nn.Module, *, drafts: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and persistent buffers. `drafts` adds those of multi-token prediction."""
    for path, module in model.named_modules():
        if drafts or "mtp" not in path.split("."):
            for key, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    yield _joined(path, key), tensor


def norm_of(module: Any) -> tuple[torch.Tensor | None, torch.Tensor | None, bool | None]:
    """The gain and bias of a norm, or of the norm within a linear, and whether it adds 1 to the gain, if known."""
    own = getattr(module, "_parameters", {})
    prefix = "" if getattr(own.get("weight"), "ndim", None) == 1 else "layer_norm_"
    adds_one = False if type(module) in (nn.RMSNorm, nn.LayerNorm) else getattr(module, "zero_centered_gamma", None)
    return own.get(f"{prefix}weight"), own.get(f"{prefix}bias"), adds_one


def vocabulary_of(model: Any) -> tuple[_Split | None, _Split | None, list[torch.Tensor]]:
    """The embedding and the output layer that a chunk computes with, and its unused copies of them."""
    table, output = find(model, "embedding.word_embeddings"), find(model, "output_layer")
    embedding, head, copies = None, None, []
    if find(table, "weight") is not None:
        if model.pre_process:
            embedding = table.weight, find(table, "tp_group")
        else:
            copies.append(table.weight)  # Multi-token prediction keeps one on its stage.
    if output is not None and find(model, "share_embeddings_and_output_weights"):
        head = model.shared_embedding_or_output_weight(), find(output, "tp_group")
        copies.append(find(output, "weight"))
    elif find(output, "weight") is not None:
        head = output.weight, find(output, "tp_group")
    return embedding, head, copies


def check_settings(config: Any) -> None:
    for cause, names in _REFUSED_SETTINGS.items():
        for name in names:
            if (value := getattr(config, name, None)) not in (None, False, "none"):
                raise QrefitError(f"Megatron's {name}={value!r} {cause}. Turn it off to use QAT.")
    check_layout(config, "train without QAT")


def check_layout(config: Any, otherwise: str) -> None:
    """Refuses the settings that store weights in an unknown order. `otherwise` is the remedy that keeps them."""
    unknown = [name for name in _OTHER_LAYOUTS if getattr(config, name, None)]
    for name in ("gtp_weight_remat_size", "expert_gtp_weight_remat_size"):
        if (getattr(config, name, None) or 1) > 1:
            unknown.append(name)
    if unknown:
        raise QrefitError(
            f"Megatron's {unknown[0]}={getattr(config, unknown[0])!r} stores weights in a layout that qrefit does not "
            f"know. Turn it off, or {otherwise}."
        )


def await_parameters(module: nn.Module) -> None:
    """With `overlap_param_gather`, a parameter is stale until a hook has run that its module's call would run."""
    for hook in module._forward_pre_hooks.values():
        if getattr(hook, "__module__", "") == "megatron.core.distributed.distributed_data_parallel":
            hook(module, ())


def await_chunk(chunk: Any) -> None:
    """`await_parameters` for a whole chunk. Trainers switch the hooks off at times, so its wrapper is asked first."""
    if find(chunk, "ddp_config.overlap_param_gather"):
        for buckets in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
            buckets.finish_param_sync(skip_next_bucket_dispatch=True)
    for module in chunk.modules():
        await_parameters(module)


def accumulates_itself(linear: Linear) -> bool:
    """Whether the module's backward pass adds the weight's gradient to `main_grad`, and hands autograd none."""
    settings = ("gradient_accumulation_fusion", "fuse_wgrad_accumulation")
    return any(getattr(linear.module, name, False) for name in settings) and hasattr(linear.masters()[0], "main_grad")


def lend_main_grad(master: Any, rounded: Any) -> None:
    """Makes such a backward pass add to the master's buffer."""
    rounded.main_grad = master.main_grad


def report_accumulated(master: Any) -> torch.Tensor | None:
    """The gradient to return after that. DistributedDataParallel needs one to run its hook, and ignores its values."""
    if not hasattr(master, "grad_added_to_main_grad"):
        return None
    master.grad_added_to_main_grad = True
    return torch.zeros_like(master) if getattr(master, "zero_out_wgrad", False) else torch.empty_like(master)


def normalized(module: Any, x: torch.Tensor) -> torch.Tensor:
    """The first half of a linear that normalizes, in float32 and rounded once, as its kernel has it."""
    gain, shape = module.layer_norm_weight.float() + bool(module.zero_centered_gamma), x.shape[-1:]
    if module.normalization == "RMSNorm":
        return F.rms_norm(x.float(), shape, gain, module.eps).to(x.dtype)
    return F.layer_norm(x.float(), shape, gain, module.layer_norm_bias.float(), module.eps).to(x.dtype)


def biases(module: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The bias that a linear adds, and the one that it returns for its caller to add."""
    bias = module.bias if getattr(module, "use_bias", True) else None
    returned = module.te_return_bias if _kind(module).startswith("TE") else module.skip_bias_add
    return (None, bias) if returned else (bias, None)


def column_product(linear: Linear, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """What a column-parallel linear computes and communicates. The weight's gradient goes through autograd."""
    from megatron.core.tensor_parallel import layers

    product = layers.linear_with_grad_accumulation_and_async_allreduce
    sequence_parallel = linear.ranks > 1 and linear.module.sequence_parallel
    return (product if weight.requires_grad else layers.linear_with_frozen_weight)(
        x,
        weight,
        bias,
        gradient_accumulation_fusion=False,
        allreduce_dgrad=linear.ranks > 1 and not sequence_parallel,
        sequence_parallel=sequence_parallel,
        tp_group=linear.group,
    )


def _kind(module: object) -> str:
    """The name of the nearest of Megatron's classes that the module is one of."""
    return next((kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("megatron.core.")), "")


def _runs_as(module: object) -> str:
    """The name of the class whose `forward` the module has, if that is one of Megatron's."""
    kind = next((kind for kind in type(module).__mro__ if "forward" in vars(kind)), object)
    return kind.__name__ if kind.__module__.startswith("megatron.core.") else ""


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
