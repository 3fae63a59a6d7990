"""The messages of a sync: a trainer's requests to the coordinator, and the coordinator's steps for its ranks.

Each travels as a JSON object with its `op`. Requests come from a network, so every field of one has a check.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar, get_type_hints

from qrefit._errors import SyncError
from qrefit._transaction.scores import MAX_STEPS, are_prompts
from qrefit._transport.wire import Message

IN_FLIGHT = ("drain", "abort", "continue")
PLACES = ("auto", "gpu", "host")
LEASE_SECONDS = 60
MAX_LEASE_SECONDS = 3600

Check = Callable[[Any], bool]


class Unanswered(SyncError):
    """The engine's ranks owe a reply that is no longer waited for."""


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= 256


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= MAX_LEASE_SECONDS


def is_limit(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 < value < math.inf)


def _is_object(value: Any) -> bool:
    return isinstance(value, dict)


def _or_none(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, (list, tuple)) and all(map(check, value))


def _one_of(*choices: Any) -> Check:
    return lambda value: value in choices


Text = Annotated[str, _is_text]
OptionalText = Annotated[str | None, _or_none(_is_text)]
Count = Annotated[int, is_count]
Flag = Annotated[bool, lambda value: isinstance(value, bool)]
Seconds = Annotated[float, _is_seconds]
Place = Annotated[str | None, _one_of(None, *PLACES)]
Objects = Annotated[list[Message], _list_of(_is_object)]


@dataclass(frozen=True, kw_only=True)
class Typed:
    """A message. `op` names its kind on the wire."""

    op: ClassVar[str]

    def to_dict(self) -> Message:
        return {"op": self.op, **vars(self)}


@dataclass(frozen=True, kw_only=True)
class Request(Typed):
    """A trainer's message. `lease` is for how long the engine's ranks may be stopped before it is refused."""

    lease: Annotated[float | None, _or_none(_is_seconds)] = None


@dataclass(frozen=True, kw_only=True)
class InAttempt(Request):
    """A request that belongs to one attempt."""

    attempt: Text


T = TypeVar("T", bound=type[Typed])
REQUESTS: dict[str, type[Typed]] = {}
STEPS: dict[str, type[Typed]] = {}


def message(op: str, *tables: dict[str, type[Typed]]) -> Callable[[T], T]:
    """Lists a kind of message as a request, a step, or both."""

    def register(kind: T) -> T:
        kind.op = op
        for table in tables:
            table[op] = kind
        return kind

    return register


@functools.cache
def _fields(kind: Any) -> list[tuple[str, Any, tuple[Check, ...]]]:
    hints = get_type_hints(kind, include_extras=True)
    defaults = {f.name: None if f.default is dataclasses.MISSING else f.default for f in dataclasses.fields(kind)}
    return [(name, default, getattr(hints[name], "__metadata__", ())) for name, default in defaults.items()]


def read(fields: Mapping[str, Any], table: Mapping[str, type[Typed]]) -> Any:
    """The message that a JSON object stands for. Fields that its kind lacks are left out."""
    op = fields.get("op")
    if not isinstance(op, str) or op not in table:
        raise SyncError(f"The engine knows no message {str(op)[:40]!r}. Install one qrefit on both sides.")
    kind: Any = table[op]
    values = {}
    for name, default, checks in _fields(kind):
        values[name] = fields.get(name, default)
        if not all(check(values[name]) for check in checks):
            raise SyncError(f"The message `{op}` has no valid `{name}`.")
    return kind(**values)


@message("hello", REQUESTS, STEPS)
class Hello(Request):
    """Asks for the manifest, and for what each rank is."""


@message("census", REQUESTS, STEPS)
class Census(Request):
    """Asks for each live tensor's address and content hash."""


@message("usage", REQUESTS, STEPS)
class Usage(Request):
    """Asks for each rank's memory and open files."""


@message("score", REQUESTS)
@dataclass(frozen=True, kw_only=True)
class Score(Request):
    """Runs tokens as ordinary requests."""

    prompts: Annotated[list[list[int]], are_prompts]
    steps: Annotated[int, lambda value: is_count(value) and value <= MAX_STEPS]
    seconds: Seconds


@message("begin", REQUESTS, STEPS)
@dataclass(frozen=True, kw_only=True)
class Begin(InAttempt):
    """Opens an attempt. `token` names the link's lanes. Without `shares`, the trainer is of the first release."""

    lease: Seconds
    digest: Text
    token: Text
    verify: Flag
    rollback: Place
    in_flight: Annotated[str, _one_of(*IN_FLIGHT)]
    drain: Annotated[float | None, is_limit] = None
    link: OptionalText = None
    turn: Annotated[int | None, _or_none(is_count)] = None
    image: Place = None
    shares: Flag = False


@message("shares", REQUESTS, STEPS)
class Shares(InAttempt):
    """Asks what each rank needs."""


@message("open", REQUESTS, STEPS)
@dataclass(frozen=True, kw_only=True)
class Open(InAttempt):
    """Has each rank open the lanes that it lacks. Each source has an `address`, and the `shares` that it has parts of.

    With `uploads` they lead to the front end. `fresh` closes the link's earlier lanes.
    """

    sources: Objects
    kinds: Annotated[list[str], _list_of(_is_text)]
    fresh: Flag
    relay: Flag = False
    uploads: Flag = False


@message("put", REQUESTS)
@dataclass(frozen=True, kw_only=True)
class Put(InAttempt):
    """Leaves its payload, one parcel of a round, in the front end."""

    source: Count
    share: Text
    number: Count
    note: Annotated[Message, _is_object]


@message("round", REQUESTS)
@dataclass(frozen=True, kw_only=True)
class Round(InAttempt):
    """Says that all sources have this round ready. `at_hand` adds that taking it needs no network.

    `via` gives each rank, by its id, the `parent` that relays to it, and whether it has a `child`.
    """

    number: Count
    at_hand: Flag = False
    via: Annotated[Message | None, _or_none(_is_object)] = None


@message("commit", REQUESTS)
@dataclass(frozen=True, kw_only=True)
class Commit(InAttempt):
    """Ends an attempt with a new version. `image` is the name by which the next delta knows this one's image."""

    version: Count
    image: OptionalText = None


@message("abort", REQUESTS)
class Abort(InAttempt):
    """Undoes an attempt."""


@message("heartbeat", REQUESTS)
class Heartbeat(InAttempt):
    """Renews an attempt's lease."""


@message("interrupt", REQUESTS)
class Interrupt(InAttempt):
    """Calls off what an attempt waits for."""


@message("detach", REQUESTS, STEPS)
@dataclass(frozen=True, kw_only=True)
class Detach(Request):
    """Closes a link's lanes or buffers."""

    token: Text


# What only a trainer of the first release sends. It is one source of whole tensors.


@message("attach", REQUESTS, STEPS)
@dataclass(frozen=True, kw_only=True)
class Attach(Request):
    """Opens two shared buffers."""

    kind: Annotated[str, _one_of("cuda", "shm")]
    size: Count
    token: Text
    handles: Annotated[list[str], lambda value: _list_of(_is_text)(value) and len(value) == 2]


@message("join", REQUESTS, STEPS)
@dataclass(frozen=True, kw_only=True)
class Join(Request):
    """Joins a broadcast group. The coordinator adds the `ids` of its ranks, in their order."""

    token: Text
    address: Text
    backend: Annotated[str, _one_of("gloo", "nccl")]
    timeout: Seconds
    port: Count
    world: Count
    first: Count
    size: Count
    ids: list[str] | None = None


@message("receive", REQUESTS, STEPS)
@dataclass(frozen=True, kw_only=True)
class Receive(Request):
    """Takes part in one broadcast."""

    token: Text
    nbytes: Count


@dataclass(frozen=True, kw_only=True)
class Pushed(InAttempt):
    """Bytes in a buffer of `token`, or in the payload. For a payload, the coordinator adds its key in the depot."""

    token: Text
    buffer: Annotated[int, _one_of(0, 1)]
    nbytes: Count
    upload: Message | None = None


@message("bucket", REQUESTS, STEPS)
@dataclass(frozen=True, kw_only=True)
class Bucket(Pushed):
    """Runs of whole members."""

    number: Count
    runs: Annotated[list[Any], _list_of(lambda run: isinstance(run, (list, tuple)))]


@message("chunk", REQUESTS, STEPS)
@dataclass(frozen=True, kw_only=True)
class Chunk(Pushed):
    """The next stretch of the whole image: its bytes, or with `base` a delta."""

    start: Count
    base: OptionalText = None


# What only the coordinator sends.


@dataclass(frozen=True, kw_only=True)
class Pull(Typed):
    """A step on a round's parcels. The first of an attempt sets the rank's lanes going."""

    attempt: str
    token: str
    number: int
    base: str | None
    staged: bool
    via: Message | None


@message("arrive", STEPS)
class Arrive(Pull):
    """Asks whether they have all come. It does not wait."""


@message("rebuild", STEPS)
class Rebuild(Pull):
    """Rebuilds, or verifies, the layers that they complete."""


@message("stage", STEPS)
class Stage(Pull):
    """Puts them in the rank's image."""


@message("depot", STEPS)
@dataclass(frozen=True, kw_only=True)
class OpenDepot(Typed):
    """Opens the lane for the payloads of `Pushed` messages."""

    address: Message


@message("image", STEPS)
@dataclass(frozen=True, kw_only=True)
class OnImage(Typed):
    """Calls `action` on the rank's image, or makes or drops one."""

    action: str
    arguments: Message


@message("vote", STEPS)
@dataclass(frozen=True, kw_only=True)
class Vote(Typed):
    """Fails unless the rank has all of the new weights."""

    verify: bool
    staged: bool


@message("roll_back", STEPS)
@dataclass(frozen=True, kw_only=True)
class RollBack(Typed):
    """Restores live storage, from the rollback copy or from the image."""

    from_image: bool


@message("end", STEPS)
class End(Typed):
    """Frees what an attempt has used."""


@message("describe", STEPS)
class Describe(Typed):
    """Asks for the manifest."""


@message("pulse", STEPS)
class Pulse(Typed):
    """Starts the rank's signs of life."""


@message("sleep", STEPS)
class Sleep(Typed):
    """Saves what no sync would write again."""


@message("wake", STEPS)
class Wake(Typed):
    """Restores what `Sleep` saved."""


@message("suspend", STEPS)
class Suspend(Typed):
    """Stops the scheduler, in an engine whose ranks each have one."""


@message("proceed", STEPS)
@dataclass(frozen=True, kw_only=True)
class Continue(Typed):
    """Tells such a scheduler the version, and lets it `run` again."""

    version: int | None
    run: bool
