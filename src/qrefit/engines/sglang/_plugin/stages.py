"""How the later stages of a pipeline reply.

SGLang hears only the first, which answers before the others have the message. So they leave their replies in the store
of the engine's own process group, and no further port is opened.
"""

import functools
import json
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from qrefit._errors import SyncError
from qrefit._transport.hosts import own_store
from qrefit._transport.threads import Spares
from qrefit._transport.wire import Message

_CONNECT_SECONDS = 10
_FOR_EVER = timedelta(days=365)  # It is the supervisor that tells a stopped stage from a slow one.
_MAX_REPLY_BYTES = 8 << 20  # A TCPStore takes no longer value.


def _key(trip: str, stage: int) -> str:
    return f"qrefit/reply/{trip}/{stage}"


def leave_reply(trip: str, stage: int, text: str) -> None:
    """In a later stage's first rank."""
    if len(text) >= _MAX_REPLY_BYTES:
        text = json.dumps([[{"error": f"The reply of pipeline stage {stage} is too long, at {len(text)} bytes."}]])
    own_store().set(_key(trip, stage), text)


def _connect(host: str, port: int) -> Any:
    return dist.TCPStore(host, port, timeout=timedelta(seconds=_CONNECT_SECONDS))


class LaterStages:
    """The front end's reader, for a pipeline of `count` stages."""

    def __init__(self, count: int) -> None:
        self._count, self._store, self._threads = count, functools.cache(_connect), Spares("qrefit-stages")

    def replies(self, address: Sequence[Any] | None, trip: str) -> Future[list[list[Message]]]:
        """For each rank of all stages but the first, its replies."""
        if address is None:
            raise SyncError("This engine's pipeline stages cannot reply, since they did not meet over TCP.")
        return self._threads.submit(lambda: self._take(self._store(*address), trip))

    def _take(self, store: Any, trip: str) -> list[list[Message]]:
        keys = [_key(trip, stage) for stage in range(1, self._count)]
        store.wait(keys, _FOR_EVER)
        ranks = [replies for key in keys for replies in json.loads(store.get(key))]
        for key in keys:
            store.delete_key(key)
        return ranks
