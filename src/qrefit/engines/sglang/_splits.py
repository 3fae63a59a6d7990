"""How SGLang's ranks split each matrix, and whether that leaves every block whole."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qrefit._errors import RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest import Entry, naming

# Split along the input dimension. Any other projection that is not replicated is split along its rows.
ROW_PARALLEL = frozenset({"o_proj", "out_proj", "down_proj", "w2", "output_linear", "dense", "fc2", "c_proj"})
REPLICATED = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|indexer\.\w+)$")


class Misfit(NamedTuple):
    """An entry that cannot have its format on this engine."""

    entry: Entry
    reason: str  # For a plan.
    error: str  # For where it cannot stay in full precision either.


def leaf_of(entry: Entry) -> str:
    return naming.module_of(entry.name).rpartition(".")[2]


def shard_shape(entry: Entry, ways: int) -> tuple[int, int]:
    rows, cols = entry.shape
    return (rows, cols // ways) if leaf_of(entry) in ROW_PARALLEL else (rows // ways, cols)


def expert_parallel_size(server_args: Mapping[str, Any]) -> int:
    if server_args.get("moe_a2a_backend") not in (None, "none"):
        return _size(server_args, "tp_size")  # SGLang overrides ep_size for every all-to-all dispatcher.
    return _size(server_args, "ep_size")


def expert_ways(server_args: Mapping[str, Any]) -> int:
    """Over how many ranks one expert's matrices are split."""
    return max(
        1, _size(server_args, "tp_size") // expert_parallel_size(server_args) // _size(server_args, "moe_dp_size")
    )


def attention_ways(server_args: Mapping[str, Any]) -> int:
    """Over how many ranks attention is split. 0.5.12 spells its data parallelism with `dp_size` and a flag."""
    groups = _size(server_args, "dp_size" if server_args.get("enable_dp_attention") else "attn_dp_size")
    if (tp := _size(server_args, "tp_size")) % groups:
        raise RecipeError(f"{groups} attention groups do not divide tp_size={tp}, which counts all the ranks.")
    return max(1, tp // groups // _size(server_args, "attn_cp_size"))


def cut_blocks(entries: Sequence[Entry], config: Mapping[str, Any], server_args: Mapping[str, Any]) -> Iterator[Misfit]:
    """The entries whose blocks SGLang's split would cut. Raises for sizes that it cannot split by at all."""
    tp, ep = _size(server_args, "tp_size"), expert_parallel_size(server_args)
    if tp % ep:
        raise RecipeError(f"ep_size={ep} does not divide tp_size={tp}, which counts all the ranks. Change one of them.")
    text = config.get("text_config") or config
    group_sizes = Counter(entry.group for entry in entries if entry.group)
    shapes = {entry.name: entry.shape for entry in entries}
    for entry in entries:
        if entry.role == "expert" and entry.count % ep:
            raise RecipeError(
                f"ep_size={ep} does not divide the {entry.count} experts of {entry.layer}. Use a size that does."
            )
        # gpt-oss's loader gives each rank whole blocks, and pads the last.
        if entry.format is None or (entry.role == "expert" and config.get("model_type") == "gpt_oss"):
            continue
        ways = _ways(entry, text, server_args)
        axis = int(leaf_of(entry) in ROW_PARALLEL)
        block = FORMATS[entry.format].block[axis]
        # The shards of a fused module lie end to end in one grid of blocks, so none of them may end in a ragged block.
        fused = axis == 0 and group_sizes[entry.group or ""] > 1 and not REPLICATED.search(naming.module_of(entry.name))
        sections = _sections(entry, shapes, text, ways) if axis == 0 else [entry.shape[1]]
        for size in sections:
            if (ways > 1 or fused or len(sections) > 1) and size % (ways * block):
                shards = f"shards of {size / ways:g} {('rows', 'columns')[axis]}"
                reason = f"SGLang's {shards} cut {entry.format}'s blocks of {block}"
                yield Misfit(entry, reason, _cut(entry, size, axis, block, ways))


def _size(server_args: Mapping[str, Any], name: str) -> int:
    size = server_args.get(name)
    if size is not None and (not isinstance(size, int) or size < 1):
        raise RecipeError(f"{name} must be a positive integer, not {size!r}.")
    return size or 1


def _count(config: Mapping[str, Any], name: str) -> int:
    """0 where the model has no such count, or one for each layer."""
    value = config.get(name)
    return max(value, 0) if isinstance(value, int) else 0


def _ways(entry: Entry, config: Mapping[str, Any], server_args: Mapping[str, Any]) -> int:
    module, tp = naming.module_of(entry.name), _size(server_args, "tp_size")
    if entry.role == "expert":
        return expert_ways(server_args)
    if REPLICATED.search(module):
        return 1
    if "shared_expert" in module:
        return tp if server_args.get("moe_a2a_backend") in (None, "none") else 1
    if ".mlp." in module:
        return _size(server_args, "moe_dense_tp_size") if server_args.get("moe_dense_tp_size") else tp
    tp = attention_ways(server_args)
    if leaf_of(entry) in ("k_proj", "v_proj"):
        return min(tp, _count(config, "num_key_value_heads") or tp)  # Ranks beyond the heads hold copies.
    return tp


def _sections(entry: Entry, shapes: Mapping[str, tuple[int, ...]], config: Mapping[str, Any], ways: int) -> list[int]:
    """The runs of rows that SGLang treats each as a matrix, where the checkpoint holds several projections in one."""
    leaf, rows = leaf_of(entry), entry.shape[0]
    if leaf in ("gate_up_proj", "input_linear", "in_proj_ba"):
        return [rows // 2] * 2
    if leaf in ("in_proj_qkv", "in_proj_qkvz") and (heads := _count(config, "linear_num_key_heads")):
        key = heads * _count(config, "linear_key_head_dim")
        return [key, (rows - 2 * key) // (2 if leaf == "in_proj_qkvz" else 1)]
    if leaf == "qkv_proj" and (heads := _count(config, "num_attention_heads")):
        shared = _count(config, "num_key_value_heads") or heads
        width = rows // (heads + 2 * shared)
        return [heads * width, max(shared, ways) * width]  # Ranks beyond the heads hold copies.
    steps = shapes.get(entry.name.replace(".in_proj.weight", ".dt_bias")) if leaf == "in_proj" else None
    return [rows - steps[0], steps[0]] if steps else [rows]  # Mamba-2's ends in a row for each head.


def _cut(entry: Entry, size: int, axis: int, block: int, ways: int) -> str:
    part = "" if size == entry.shape[axis] else "a section of "
    what = f"{entry.member_name(0)} has {part}{size} {('rows', 'columns')[axis]}"
    leaves = ", ".join(map(repr, naming.fusion_of(entry.name)[1] or [leaf_of(entry)]))
    ignore = "use moe=None" if entry.role == "expert" else f"add {leaves} to the recipe's ignore"
    if size % block:
        return (
            f"{what}, and SGLang cannot fuse or split a matrix that ends in part of a {block}-wide {entry.format} "
            f"block. Use mxfp8, or {ignore}."
        )
    fitting = max(n for n in range(1, ways) if ways % n == 0 and size % (n * block) == 0)
    split = (
        f"raise ep_size until tp_size / ep_size is {fitting}" if entry.role == "expert" else f"use tp_size={fitting}"
    )
    return (
        f"{what}, and splitting them over {ways} ranks cuts {entry.format}'s blocks of {block}. "
        f"Either {split}, or {ignore}."
    )
