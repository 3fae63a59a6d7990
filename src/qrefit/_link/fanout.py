"""Broadcasts each bucket to the engines that still stand, and forms the group anew when those change."""

from collections.abc import Sequence
from concurrent.futures import Future
from urllib.parse import urlsplit

from qrefit._errors import SyncError
from qrefit._link.replica import Replica
from qrefit._sender import Bucket
from qrefit._transport.broadcast import Root
from qrefit._transport.wire import Message


class Fanout:
    """A link's broadcast group, with the engines that are in it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._root: Root | None = None
        self._members: list[Replica] = []

    @property
    def token(self) -> str:
        return self._root.token if self._root else ""

    def _form(self, members: list[Replica], bucket: Bucket) -> None:
        self.close()
        sizes = [len(replica.hello["ranks"]) for replica in members]
        hosts = [urlsplit(replica.endpoint.name).hostname or "127.0.0.1" for replica in members]
        self._root, self._members = Root(hosts, bucket.buffer, 1 + sum(sizes), self._timeout), members
        offers = ({"op": "join", "first": 1 + sum(sizes[:index]), **self._root.offer} for index in range(len(sizes)))
        self._together([replica.ask(offer) for replica, offer in zip(members, offers, strict=True)], None)
        for replica in members:
            replica.attached = True

    def _together(self, asked: list[Future[Message]], bucket: Bucket | None) -> None:
        """The trainer's part of a collective step. An engine that does not answer drops out of the attempt."""
        assert self._root is not None
        errors = []
        try:
            self._root.join() if bucket is None else self._root.send(bucket.buffer[: bucket.nbytes])
        except OSError as error:
            errors.append(str(error))
        for replica, future in zip(self._members, asked, strict=True):
            if "error" in (reply := future.result()):
                errors.append(reply["error"])
                if replica.status.state == "unknown":
                    replica.error = reply["error"]
        if errors:
            raise OSError(errors[-1])

    def send(self, bucket: Bucket, replicas: Sequence[Replica]) -> None:
        """On return every remote engine that stands has the bucket in its buffer."""
        for replica in replicas:  # A broadcast's timeout is not to be spent on a drain, or on the last bucket.
            replica.catch_up()
        for _ in range(len(replicas) + 1):
            members = [replica for replica in replicas if replica.error is None and not replica.is_local]
            if not members:
                return
            try:
                if members != self._members or not all(replica.attached for replica in members):
                    self._form(members, bucket)
                message = {"op": "receive", "token": self.token, "nbytes": bucket.nbytes}
                self._together([replica.ask(message) for replica in members], bucket)
                return
            except OSError as error:
                cause = error
                self.close()
        raise SyncError(f"The broadcast does not reach the engines: {cause}. Try transport='bytes'.")

    def close(self) -> None:
        root, members, self._root, self._members = self._root, self._members, None, []
        if root is not None:
            root.close()
            for replica in members:
                replica.attached = False
                replica.tell({"op": "detach", "token": root.token})
