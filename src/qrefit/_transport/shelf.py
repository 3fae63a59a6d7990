"""Where a giver's parcels wait for the lanes that ask for them."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence

from qrefit._transport.giver import Cargo, Refused
from qrefit._transport.wire import Message

_REMEMBERED_ATTEMPTS = 64
# Makes the cargo for a request. The second argument is the kind of memory that the lane can borrow.
Maker = Callable[[Message, str | None], Cargo]


class Shelf:
    """A giver's `Stock`. A request names its `attempt`, and gets nothing once that has ended.

    Within an attempt, a parcel is known by the request's values of `fields`. An `alive` shelf tells those who wait so.
    """

    def __init__(self, fields: Sequence[str], *, alive: bool) -> None:
        self._fields, self._alive = ("attempt", *fields), alive
        self._makers: dict[tuple[Hashable, ...], Maker] = {}
        self._asked: set[tuple[Hashable, ...]] = set()
        self._ended: deque[str] = deque(maxlen=_REMEMBERED_ATTEMPTS)
        self._changed = threading.Condition()

    def _key(self, request: Message) -> tuple[Hashable, ...]:
        return tuple(request.get(field) for field in self._fields)

    def put(self, request: Message, make: Maker) -> None:
        with self._changed:
            if request["attempt"] not in self._ended:
                self._makers[self._key(request)] = make
                self._changed.notify_all()

    def remove(self, request: Message) -> None:
        """For a parcel whose memory is about to be used again. Whoever asks for it is refused."""
        self.put(request, _gone)

    def end(self, attempt: str) -> None:
        with self._changed:
            if attempt not in self._ended:
                self._ended.append(attempt)
            self._makers = {key: make for key, make in self._makers.items() if key[0] != attempt}
            self._asked = {key for key in self._asked if key[0] != attempt}
            self._changed.notify_all()

    def await_request(self, request: Message, timeout: float) -> bool:
        """Whether a lane has asked for this, or its attempt has ended, within `timeout`."""
        key = self._key(request)
        with self._changed:
            return self._changed.wait_for(lambda: key in self._asked or key[0] in self._ended, timeout)

    def get(self, request: Message, lends: str | None, timeout: float) -> Cargo | None:
        key = self._key(request)
        with self._changed:
            if key not in self._asked and key[0] not in self._ended:
                self._asked.add(key)
                self._changed.notify_all()
            self._changed.wait_for(lambda: key in self._makers or key[0] in self._ended, timeout)
            if key[0] in self._ended:
                raise Refused("the attempt has ended")
            make = self._makers.get(key)
        return None if make is None else make(request, lends)

    def is_alive(self) -> bool:
        return self._alive


def _gone(request: Message, lends: str | None) -> Cargo:
    raise Refused("that round is no longer held")
