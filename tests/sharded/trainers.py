"""What a rank makes in these tests: a model, its shards in many layouts, and engines to compare."""

import copy
import functools
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import qrefit
from qrefit._weights import Checkpoint
from tests.live import differing, live_bytes
from tests.tiny_models import tiny_model

# Five experts leave the last of four ranks none. Quarters of 160 and 288 cut the blocks of every format.
ODD = {"hidden_size": 160, "moe_intermediate_size": 288, "num_experts": 5, "vocab_size": 251}
SMALL_BUCKETS = 400_000


@functools.cache
def _model(seed):
    return tiny_model("qwen3_moe", seed, **ODD)


def model(seed):
    return copy.deepcopy(_model(seed))


def save_models(root):
    """Before the ranks start: among them, transformers would save on the first only."""
    for seed in range(3):
        _model(seed).save_pretrained(root / str(seed))


def folder(seed):
    return os.path.abspath(str(seed))


def checkpoint(seed):
    """Experts one by one."""
    return {name: tensor.clone() for name, tensor in Checkpoint(folder(seed)).items()}


def engine(recipe, seed=0):
    return qrefit.EmbeddedEngine(folder(seed), recipe, device="cpu")


_engines = functools.cache(engine)


def reused_engine(recipe):
    """At version 0, with the weights of seed 0."""
    with qrefit.connect(_engines(recipe)) as link:
        link.sync(_model(0), version=0)
    return _engines(recipe)


@functools.cache
def _cold(recipe, seed):
    return live_bytes(engine(recipe, seed))


def differences(live, recipe, seed):
    """From a cold load."""
    return differing(live_bytes(live), _cold(recipe, seed))


def connect(engine, recipe=None, **options):
    return qrefit.connect(engine, recipe, **{"group": dist.group.WORLD, "bucket_bytes": SMALL_BUCKETS} | options)


@functools.cache
def mesh(*shape):
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def fsdp(module, on=None, **options):
    for each in (*module.model.layers, module):
        fully_shard(each, mesh=mesh(4) if on is None else on, **options)
    return module


@functools.cache
def fsdp_state(seed):
    return fsdp(model(seed)).state_dict()


def masters(seed):
    """Float32 weights that are not BF16 numbers, and round to those of `model(seed)`."""
    module = model(seed).float()
    for weight in module.parameters():
        weight.data *= 1 + 2**-10
    return fsdp(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False))


def fsdp_with_tensor_parallelism(seed):
    module, grid = model(seed), mesh(2, 2)
    styles = {name: ColwiseParallel() for name in ("q_proj", "k_proj", "v_proj")} | {"o_proj": RowwiseParallel()}
    for layer in module.model.layers:
        parallelize_module(layer.self_attn, grid["inner"], styles)
    fsdp(module, grid["outer"])
    assert isinstance(module.model.layers[0].self_attn.q_proj.weight.placements[0], _StridedShard)
    return module


def distributed(tensors, on, placements):
    """`placements` is a function of a tensor's number of dimensions."""
    return {name: distribute_tensor(t, on, placements(t.ndim), src_data_rank=None) for name, t in tensors.items()}


def _state(seed, shape, placements):
    return distributed(model(seed).state_dict(), mesh(*shape), placements)


def own_experts(seed):
    """Plain tensors. All ranks have all that is not an expert."""
    owners = [2, 2, 0, 3, 2]
    return {
        name: tensor
        for name, tensor in checkpoint(seed).items()
        if ".experts." not in name or owners[int(name.split(".")[-3])] == dist.get_rank()
    }


def stages(seed):
    """Two pipeline stages, each sharded over two ranks."""
    grid = mesh(2, 2)
    last = grid["outer"].get_local_rank() == 1
    tensors = {name: t for name, t in model(seed).state_dict().items() if ("layers.1" in name or "lm_" in name) == last}
    return distributed(tensors, grid["inner"], lambda _: [Shard(0)])


def reusing_stream(seed):
    """In reverse order, and every tensor is overwritten once the next is asked for."""
    for name, tensor in reversed(_state(seed, (4,), lambda _: [Shard(0)]).items()):
        yield name, tensor
        tensor.to_local().zero_()


LAYOUTS = {
    "fsdp": lambda seed: fsdp(model(seed)),
    "fsdp state_dict": lambda seed: fsdp(model(seed)).state_dict(),
    "fsdp named_parameters": lambda seed: fsdp(model(seed)).named_parameters(),
    "float32 masters": masters,
    "hsdp": lambda seed: fsdp(model(seed), mesh(2, 2)),
    "fsdp with tensor parallelism": fsdp_with_tensor_parallelism,
    "last dimension": lambda seed: _state(seed, (4,), lambda ndim: [Shard(ndim - 1)]),
    "rows of fused stacks": lambda seed: _state(seed, (4,), lambda ndim: [Shard(max(ndim - 2, 0))]),
    "rows and columns": lambda seed: _state(seed, (2, 2), lambda ndim: [Shard(max(ndim - 2, 0)), Shard(ndim - 1)]),
    "strided": lambda seed: _state(seed, (4,), lambda ndim: [_StridedShard(max(ndim - 2, 0), split_factor=2)]),
    "experts with fsdp": lambda seed: _state(
        seed, (2, 2), lambda ndim: [Shard(1), Shard(0)] if ndim == 3 else [Shard(0), Replicate()]
    ),
    "separate sharded experts": lambda seed: distributed(checkpoint(seed), mesh(4), lambda ndim: [Shard(ndim - 1)]),
    "replicate": lambda seed: _state(seed, (4,), lambda _: [Replicate()]),
    "plain on all ranks": model,
    "plain on one rank": lambda seed: model(seed) if dist.get_rank() == 2 else {},
    "own experts": own_experts,
    "stages": stages,
    "reusing stream": reusing_stream,
}
