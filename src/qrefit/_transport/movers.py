"""The kinds of mover, and which of them can join two processes."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from qrefit._transport import groups, lending, nixl
from qrefit._transport.cargo import Giving, Taking
from qrefit._transport.control import Control
from qrefit._transport.wire import Message

ENDS: dict[
    str, tuple[Callable[[str, Control, torch.device], Giving], Callable[[str, Control, torch.device], Taking]]
] = {
    "cuda": (lending.Lender, lending.Borrower),
    "shm": (lending.Lender, lending.Borrower),
    "nixl": (nixl.Exposer, nixl.Reader),
    "nccl": (groups.Sender, groups.Receiver),
    "gloo": (groups.Sender, groups.Receiver),
}


def abilities(device: torch.device) -> Message:
    """What one end tells the other, so that no mover is tried that cannot work."""
    gpu = nccl = None
    if device.type == "cuda":
        gpu = str(torch.cuda.get_device_properties(device).uuid)
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
    return {"gpu": gpu, "nccl": nccl, "nccl_host": os.environ.get("NCCL_HOSTID"), "nixl": bool(nixl.package())}


def obstacle(kind: str, ours: Message, theirs: Message, is_near: bool) -> str | None:
    """Why `kind` does not apply to a pair, or None if it does. Raises if it applies and would hang."""
    if kind in ("cuda", "shm") and not is_near:
        return "the giver is not reached over a Unix socket"
    if kind in ("cuda", "nccl") and not (ours["gpu"] and theirs["gpu"]):
        return "it needs a GPU at both ends"
    if kind in ("nixl", "nccl") and not (ours[kind] and theirs[kind]):
        return f"it is not installed {'at the giver' if ours[kind] else 'here'}"
    if kind == "nccl" and (ours["gpu"], ours["nccl_host"]) == (theirs["gpu"], theirs["nccl_host"]):
        return "both ends use the same GPU"
    if kind == "nccl" and ours["nccl"] != theirs["nccl"]:
        raise OSError(
            f"the giver has NCCL {theirs['nccl']} and this process {ours['nccl']}; install one version in both"
        )
    return None


def with_index(device: torch.device) -> torch.device:
    """The GPU that a bare `cuda` means in this thread. In a new thread it would mean the first."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device
