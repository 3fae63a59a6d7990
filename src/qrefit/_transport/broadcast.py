"""An engine rank's end of the broadcast group that a trainer of the first release forms."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from qrefit._transport.control import address_towards
from qrefit._transport.groups import new_backend, within
from qrefit._transport.wire import Message

# As multiples of the group's timeout. The first is above 1, since a back end's own error says more than ours.
_CALL_TIMEOUTS = 1.25
_ABORT_TIMEOUTS = 0.125


class Member:
    """One rank of the group. No call outlasts the timeout by much, whatever the others do.

    A bucket is rebuilt before the next is received, so one buffer is enough.
    """

    def __init__(self, offer: Message, rank: int, device: torch.device) -> None:
        kind, address, self._timeout = offer["backend"], offer["address"], offer["timeout"]
        buffer = torch.empty(offer["size"], dtype=torch.uint8, device=device if kind == "nccl" else "cpu")
        self.tensors = [buffer, buffer]

        def join() -> Any:
            store = dist.TCPStore(address, offer["port"], timeout=timedelta(seconds=self._timeout))
            prefixed = dist.PrefixStore(offer["token"], store)
            return new_backend(kind, prefixed, rank, offer["world"], address_towards(address), self._timeout)

        self._backend = within(_CALL_TIMEOUTS * self._timeout, join)

    def receive(self, nbytes: int) -> None:
        """After a failure the group is closed, which tells the members that are still waiting on this one."""
        if (backend := self._backend) is None:
            raise OSError("the group was given up")
        tensor = self.tensors[0][:nbytes]
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

        def take_part() -> None:
            if stream is not None:  # A new thread starts on the first GPU.
                torch.cuda.set_device(tensor.device)
                torch.cuda.set_stream(stream)
            backend.broadcast([tensor]).wait()
            if stream is not None:
                stream.synchronize()

        try:
            within(_CALL_TIMEOUTS * self._timeout, take_part)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            with contextlib.suppress(OSError):
                within(_ABORT_TIMEOUTS * self._timeout, backend.abort)
