"""How the later stages of a pipeline reply.

SGLang hears only the first, which answers before the others have the message. So they leave their replies in the store
of the engine's own process group, and no further port is opened.
"""

import functools
from datetime import timedelta

import torch.distributed as dist

from qrefit._errors import SyncError

_CONNECT_SECONDS = 10
_FOR_EVER = timedelta(days=365)  # It is the supervisor that tells a stopped stage from a slow one.


def _key(trip: str, stage: int) -> str:
    return f"qrefit/reply/{trip}/{stage}"


@functools.cache
def _store(host: str, port: int) -> dist.TCPStore:
    try:
        return dist.TCPStore(host, port, timeout=timedelta(seconds=_CONNECT_SECONDS))
    except RuntimeError as error:
        raise SyncError(f"The engine does not reach its pipeline stages through {host}:{port}: {error}") from None


def leave_reply(address: tuple[str, int], trip: str, stage: int, text: str) -> None:
    _store(*address).set(_key(trip, stage), text)


def take_replies(address: tuple[str, int], trip: str, stages: int) -> list[bytes]:
    """Waits for those of all stages but the first."""
    store, keys = _store(*address), [_key(trip, stage) for stage in range(1, stages)]
    store.wait(keys, _FOR_EVER)
    replies = [store.get(key) for key in keys]
    for key in keys:
        store.delete_key(key)
    return replies
