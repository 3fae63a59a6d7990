"""What a checkpoint tensor's name and shape say: its layer, its role, and what engines fuse it with."""

import re
from collections.abc import Sequence

import torch

from qrefit._manifest.entry import EXPERT, Entry, Role

# The module that engines build, and the projections in it, in order.
FUSIONS = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("fused_qkv_a_proj_with_mqa", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
)
_FUSION_OF = {leaf: (fused, leaves) for fused, leaves in FUSIONS for leaf in leaves}

EMBEDDING = "embedding"
HEAD = "output head"
ROUTER = "router"
TOWER = "outside the language model"
NOT_A_PROJECTION = "not a projection"
UNSPLIT = "experts stacked in a layout that qrefit cannot split"

_BLOCK = re.compile(r"(?:[^.]+\.)*?\d+(?=\.)")
_MEMBER = re.compile(r"(.*\bexperts\.)(\d+)(\..+)")
_STACK = re.compile(
    r"(.*)\.(?:experts\.(gate_up_proj|gate_proj|up_proj|down_proj)|(input_linear|output_linear)\.weight)"
)
_ANY_STACK = re.compile(r"\.experts\.|\.moe\.\w+_proj\.weight$")
_FLAT_STACK = re.compile(r"\.experts\.mlp\.[wv]\d$")  # DBRX lays its experts end to end in one matrix.
_ATTENTION = re.compile(r"att(n|ention)\.")
_TOWER = re.compile(r"(^|[._])(visual|vision|vit|audio|speech|image|projector|connector|resampler|merger)([._]|$)")
_DRAFT = re.compile(r"(^|\.)mtp(_layers)?\.")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output_layer|shared_head|score|v_head|classifier)\.|^output\.")
_EMBEDDING = re.compile(r"embed|(^|\.)(wte|wpe)\.")
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)\.")
_NEVER_PROJECTION = re.compile(r"norm(?!.*\.attn\.)|(^|\.)(ln_|lora_)")  # DBRX's attention is in `norm_attn_norm`.
_PROJECTION = re.compile(r"proj|(^|\.)(w[123]|fc[12])\.weight$")
# Engines hold these in float32, whether or not transformers does.
_FLOAT32 = (".A_log", ".e_score_correction_bias", ".expert_bias")


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def layer_of(name: str) -> str:
    """The numbered block that holds a tensor, else its module."""
    block = _BLOCK.match(name)
    return block[0] if block else module_of(name)


def experts_of(entry: Entry) -> str | None:
    """The module that holds all the routed experts of the entry's layer, if the entry is in it."""
    container, found, _ = entry.name.partition(f".{EXPERT}.")
    return container if found else None


def fusion_of(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The module that engines fuse a weight or bias into, and the projections that it may hold."""
    parent, dot, leaf = module_of(name).rpartition(".")
    if leaf not in _FUSION_OF:
        return None, ()
    fused, leaves = _FUSION_OF[leaf]
    return parent.removesuffix(f".{EXPERT}") + dot + fused, leaves


def split_member(name: str) -> tuple[str, int]:
    """The name of the entry that holds a tensor, and the tensor's index in it."""
    member = _MEMBER.fullmatch(name)
    return (member[1] + EXPERT + member[3], int(member[2])) if member else (name, 0)


def stacked_members(name: str) -> tuple[str, ...]:
    """The entries in a tensor of stacked experts, in the order of its rows. Empty for any other name."""
    stack = _STACK.fullmatch(name)
    if stack is None:
        return ()
    block, kind = stack[1], stack[2] or stack[3]
    # Engines load Granite's experts under Mixtral's names, and both call the block `block_sparse_moe`.
    gate, up, down = ("w1", "w3", "w2") if block.endswith("block_sparse_moe") else ("gate_proj", "up_proj", "down_proj")
    leaves = {"gate_proj": [gate], "up_proj": [up], "down_proj": [down], "output_linear": [down]}.get(kind, [gate, up])
    return tuple(f"{block}.experts.{EXPERT}.{leaf}.weight" for leaf in leaves)


def stacked_names(container: str) -> list[str]:
    """Every name under which trainers and checkpoints stack the experts of this module."""
    own = [f"{container}.{kind}" for kind in ("gate_up_proj", "gate_proj", "up_proj", "down_proj")]
    return own + [f"{module_of(container)}.{kind}.weight" for kind in ("input_linear", "output_linear")]


def is_in_tower(name: str) -> bool:
    return bool(_TOWER.search(name))


def is_router(name: str) -> bool:
    return bool(_ROUTER.search(name))


def table_kind(name: str) -> str:
    """For a matrix with a row for each token: `HEAD`, `EMBEDDING`, or neither."""
    return HEAD if _HEAD.search(name) else EMBEDDING if _EMBEDDING.search(name) else NOT_A_PROJECTION


def stored_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if name.endswith(_FLOAT32) else dtype


def judge(name: str, shape: Sequence[int]) -> tuple[Role, str]:
    """A tensor's role, and for one that is never quantized, the reason."""
    if is_in_tower(name):
        return "other", TOWER
    if _DRAFT.search(name):
        return "other", "draft head"
    if _HEAD.search(name):
        return "other", HEAD
    if is_router(name):
        return "other", ROUTER
    if EXPERT not in name and ((len(shape) == 3 and _ANY_STACK.search(name)) or _FLAT_STACK.search(name)):
        return "other", "attention's experts" if _ATTENTION.search(name) else UNSPLIT
    if len(shape) != 2 or not name.endswith(".weight") or _NEVER_PROJECTION.search(name):
        return "other", NOT_A_PROJECTION
    if _EMBEDDING.search(name):
        return "other", EMBEDDING
    if not _BLOCK.match(name) and not _PROJECTION.search(name):
        return "other", NOT_A_PROJECTION
    return "expert" if EXPERT in name else "linear", ""


def new_entry(name: str, shape: Sequence[int], dtype: torch.dtype, count: int = 1) -> Entry:
    """An entry as its name and shape describe it, before any recipe."""
    role, reason = judge(name, shape)
    if role != "other" and not dtype.is_floating_point:
        role, reason = "other", "not floating point"
    group = fusion_of(name)[0] if len(shape) == 2 and name.endswith(".weight") else None
    return Entry(name, tuple(shape), stored_dtype(name, dtype), count, role, layer_of(name), group, reason=reason)


def natural_key(name: str) -> list[tuple[int, str]]:
    """Sorts `layers.2` before `layers.10`."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in name.split(".")]


def entry_order(entry: Entry) -> tuple[object, ...]:
    """Towers, embeddings, blocks, the rest, the head. It uses names alone, as versions of transformers differ."""
    layer = entry.layer + "."
    stage = 1 if _BLOCK.match(layer) else 0 if _EMBEDDING.search(layer) else 3 if _HEAD.search(layer) else 2
    fused, leaves = fusion_of(entry.name)
    place = leaves.index(module_of(entry.name).rpartition(".")[2]) if fused else 0
    return not is_in_tower(layer), stage, natural_key(entry.layer), fused or entry.name, place, entry.name
