"""Where this process is, among hosts and on the network."""

import socket
from pathlib import Path
from typing import Any

import torch.distributed as dist

from qrefit._transport.control import address_towards

__all__ = ["address_towards", "host_id", "own_store", "store_address"]


def host_id() -> str:
    """Equal in two processes that may be able to share memory. Opening some is the proof."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else socket.gethostname()


def own_store() -> Any:
    """The store in which this process's default group met, without any prefix."""
    store: Any = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def store_address() -> tuple[str, int] | None:
    """Where this process's default group met. All its ranks can reach that. None if it is not on the network."""
    store = own_store() if dist.is_initialized() else None
    return (store.host, store.port) if isinstance(store, dist.TCPStore) else None
