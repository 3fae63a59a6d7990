"""The messages of a sync: a trainer's requests to the coordinator, and the coordinator's steps for its ranks.

Each travels as a JSON object with its `op`. Requests come from a network, so every field of one has a check.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, get_type_hints

from typing_extensions import dataclass_transform

from qrefit._errors import SyncError
from qrefit._transaction.scores import MAX_STEPS, are_prompts
from qrefit._transport.wire import Message

IN_FLIGHT = ("drain", "abort", "continue")
PLACES = ("auto", "gpu", "host")
ROLLBACK_PLACES = (*PLACES, "reserved")
LEASE_SECONDS = 60
MAX_LEASE_SECONDS = 3600
MAX_CAUSE = 1000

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
Objects = Annotated[list[Message], _list_of(_is_object)]


REQUESTS: dict[str, type["Typed"]] = {}
STEPS: dict[str, type["Typed"]] = {}


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Typed:
    """A message, as a frozen dataclass. `op` names its kind on the wire, where it is a request, a step, or both."""

    op: ClassVar[str]

    def __init_subclass__(cls, op: str = "", request: bool = False, step: bool = False) -> None:
        dataclass(frozen=True, kw_only=True)(cls).op = op
        if request:
            REQUESTS[op] = cls
        if step:
            STEPS[op] = cls

    def to_dict(self) -> Message:
        return {"op": self.op, **vars(self)}


class Request(Typed):
    """A trainer's message. `lease` is for how long the engine's ranks may be stopped before it is refused."""

    lease: Annotated[float | None, _or_none(_is_seconds)] = None


class InAttempt(Request):
    """A request that belongs to one attempt."""

    attempt: Text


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


class Hello(Request, op="hello", request=True, step=True):
    """Asks for the manifest, and for what each rank is."""


class Status(Request, op="status", request=True):
    """Asks how the engine is, and how its syncs went. It waits for no other request."""


class Census(Request, op="census", request=True, step=True):
    """Asks for each live tensor's address and content hash."""


class Usage(Request, op="usage", request=True, step=True):
    """Asks for each rank's memory and open files."""


class Score(Request, op="score", request=True):
    """Runs tokens as ordinary requests."""

    prompts: Annotated[list[list[int]], are_prompts]
    steps: Annotated[int, lambda value: is_count(value) and value <= MAX_STEPS]
    seconds: Seconds
    lora: OptionalText = None


class Begin(InAttempt, op="begin", request=True, step=True):
    """Opens an attempt. `token` names the link's lanes. Without `shares`, the trainer is of the first release."""

    lease: Seconds
    digest: Text
    draft: OptionalText = None  # The digest of the draft, from a trainer that knows of one.
    token: Text
    verify: Flag
    rollback: Annotated[str | None, _one_of(None, *ROLLBACK_PLACES)]
    in_flight: Annotated[str, _one_of(*IN_FLIGHT)]
    drain: Annotated[float | None, is_limit] = None
    link: OptionalText = None
    turn: Annotated[int | None, _or_none(is_count)] = None
    image: Annotated[str | None, _one_of(None, *PLACES)] = None
    shares: Flag = False
    together: Flag = False  # The trainer knows how to refit engines that serve prefill and decoding apart.


class Shares(InAttempt, op="shares", request=True, step=True):
    """Asks what each rank needs."""


class Open(InAttempt, op="open", request=True, step=True):
    """Has each rank open the lanes that it lacks. Each source has an `address`, and the `shares` that it has parts of.

    With `uploads` they lead to the front end. `fresh` closes the link's earlier lanes.
    """

    sources: Objects
    kinds: Annotated[list[str], _list_of(_is_text)]
    fresh: Flag
    relay: Flag = False
    uploads: Flag = False


class Put(InAttempt, op="put", request=True):
    """Leaves its payload, one parcel of a round, in the front end."""

    source: Count
    share: Text
    number: Count
    note: Annotated[Message, _is_object]


class Round(InAttempt, op="round", request=True):
    """Says that all sources have this round ready. `at_hand` adds that taking it needs no network.

    `via` gives each rank, by its id, the `parent` that relays to it, and whether it has a `child`. With `onward` the
    ranks go on with later rounds for as long as those keep coming, which saves a trip to them for each.
    """

    number: Count
    at_hand: Flag = False
    onward: Flag = False
    via: Annotated[Message | None, _or_none(_is_object)] = None


class Gate(InAttempt, op="gate", request=True):
    """Has an engine that serves half of each request let in only those in `rooms`. It names the rooms that are in."""

    number: Count
    rooms: Annotated[list[int], _list_of(lambda value: type(value) is int)]
    drain: Flag


class Prepare(InAttempt, op="prepare", request=True):
    """All of `commit` but its verdict. The engine stays paused."""

    image: OptionalText = None


class Commit(InAttempt, op="commit", request=True):
    """Ends an attempt with a new version. `image` is the name by which the next delta knows this one's image."""

    version: Count
    image: OptionalText = None


class GivingUp(InAttempt):
    """A request that ends an attempt early. The `cause` is for the engine's log."""

    cause: Annotated[str | None, _or_none(lambda value: isinstance(value, str) and len(value) <= MAX_CAUSE)] = None


class Abort(GivingUp, op="abort", request=True):
    """Undoes an attempt. `undecided` says that no engine was told to commit, so a prepared one may serve on."""

    undecided: Flag = False


class Heartbeat(InAttempt, op="heartbeat", request=True):
    """Renews an attempt's lease."""


class Interrupt(GivingUp, op="interrupt", request=True):
    """Calls off what an attempt waits for."""


class Detach(Request, op="detach", request=True, step=True):
    """Closes a link's lanes or buffers."""

    token: Text


class LoraPart(InAttempt, op="lora_part", request=True, step=True):
    """Some of an adapter's tensors, as a safetensors file in the payload. `attempt` names the upload."""

    number: Count
    nbytes: Count
    upload: Message | None = None


class LoraSwap(InAttempt, op="lora_swap", request=True, step=True):
    """Serves the `tensors` that have come under `name`. `config` is as PEFT's. The coordinator adds `pinned`."""

    name: Annotated[str, lambda value: _is_text(value) and value != ""]
    config: Annotated[Message, _is_object]
    tensors: Count
    pinned: Flag = False


# What only a trainer of the first release sends. It is one source of whole tensors.


class Attach(Request, op="attach", request=True, step=True):
    """Opens two shared buffers."""

    kind: Annotated[str, _one_of("cuda", "shm")]
    size: Count
    token: Text
    handles: Annotated[list[str], lambda value: _list_of(_is_text)(value) and len(value) == 2]


class Join(Request, op="join", request=True, step=True):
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


class Receive(Request, op="receive", request=True, step=True):
    """Takes part in one broadcast."""

    token: Text
    nbytes: Count


class Pushed(InAttempt):
    """Bytes in a buffer of `token`, or in the payload. For a payload, the coordinator adds its key in the depot."""

    token: Text
    buffer: Annotated[int, _one_of(0, 1)]
    nbytes: Count
    upload: Message | None = None


class Bucket(Pushed, op="bucket", request=True, step=True):
    """Runs of whole members."""

    number: Count
    runs: Annotated[list[Any], _list_of(lambda run: isinstance(run, (list, tuple)))]


class Chunk(Pushed, op="chunk", request=True, step=True):
    """The next stretch of the whole image: its bytes, or with `base` a delta."""

    start: Count
    base: OptionalText = None


# What only the coordinator sends.


class Pull(Typed):
    """A step on a round's parcels. The first of an attempt sets the rank's lanes going."""

    attempt: str
    token: str
    number: int
    base: str | None
    staged: bool
    via: Message | None


class Arrive(Pull, op="arrive", step=True):
    """Asks whether they have all come. It does not wait."""


class Rebuild(Pull, op="rebuild", step=True):
    """Rebuilds, or verifies, the layers that they complete."""

    onward: bool = False


class Stage(Pull, op="stage", step=True):
    """Puts them in the rank's image, if they have come. It waits for them only if they are `at_hand`."""

    at_hand: bool = False
    onward: bool = False


class OpenDepot(Typed, op="depot", step=True):
    """Opens the lane for the payloads of `Pushed` messages."""

    address: Message


class OnImage(Typed, op="image", step=True):
    """Calls `action` on the rank's image, or makes or drops one."""

    action: str
    arguments: Message


class LoraDrop(Typed, op="lora_drop", step=True):
    """Unloads these adapters, where they are loaded."""

    ids: list[str]


class Vote(Typed, op="vote", step=True):
    """Fails unless the rank has all of the new weights."""

    verify: bool
    staged: bool


class RollBack(Typed, op="roll_back", step=True):
    """Restores live storage, from the rollback copy or from the image."""

    from_image: bool


class End(Typed, op="end", step=True):
    """Frees what an attempt has used."""


class Describe(Typed, op="describe", step=True):
    """Asks for the manifest."""


class Pulse(Typed, op="pulse", step=True):
    """Starts the rank's signs of life."""


class Sleep(Typed, op="sleep", step=True):
    """Returns reserved memory. If the engine `wipes` its own, saves what no sync would write again."""

    wipes: Flag = True


class Wake(Typed, op="wake", step=True):
    """Restores what `Sleep` saved."""


class Suspend(Typed, op="suspend", step=True):
    """Stops the scheduler, in an engine whose ranks each have one."""


class Continue(Typed, op="proceed", step=True):
    """Tells such a scheduler the version, and lets it `run` again."""

    version: int | None
    run: bool
