"""What each message to the coordinator must hold. They come from a network, so nothing else is let through."""

import math
from collections.abc import Callable
from typing import Any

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


def _text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= 256


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _text_or_none(value: Any) -> bool:
    return value is None or _text(value)


def _seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= MAX_LEASE_SECONDS


def is_limit(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 < value < math.inf)


def _runs(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(isinstance(run, (list, tuple)) for run in value)


_IN_ANY: dict[str, Check] = {"lease": lambda value: value is None or _seconds(value)}
_FIELDS: dict[str, dict[str, Check]] = {
    "hello": {},
    "census": {},
    "usage": {},
    "score": {
        "prompts": are_prompts,
        "steps": lambda value: is_count(value) and value <= MAX_STEPS,
        "seconds": _seconds,
    },
    "attach": {
        "kind": lambda value: value in ("cuda", "shm"),
        "size": is_count,
        "token": _text,
        "handles": lambda value: isinstance(value, list) and len(value) == 2 and all(map(_text, value)),
    },
    "detach": {"token": _text},
    "join": {
        "token": _text,
        "address": _text,
        "backend": lambda value: value in ("gloo", "nccl"),
        "timeout": _seconds,
        **dict.fromkeys(("port", "world", "first", "size"), is_count),
    },
    "receive": {"token": _text, "nbytes": is_count},
    "begin": {
        "attempt": _text,
        "digest": _text,
        "token": _text,
        "verify": lambda value: isinstance(value, bool),
        "rollback": lambda value: value is None or value in PLACES,
        "in_flight": lambda value: value in IN_FLIGHT,
        "lease": _seconds,
        "drain": is_limit,
        "link": _text_or_none,
        "turn": lambda value: value is None or is_count(value),
        "image": lambda value: value is None or value in PLACES,
    },
    "bucket": {
        "attempt": _text,
        "number": is_count,
        "token": _text,
        "buffer": lambda value: value in (0, 1),
        "nbytes": is_count,
        "runs": _runs,
    },
    "chunk": {
        "attempt": _text,
        "token": _text,
        "buffer": lambda value: value in (0, 1),
        "base": _text_or_none,
        **dict.fromkeys(("start", "nbytes"), is_count),
    },
    "commit": {"attempt": _text, "version": is_count, "image": _text_or_none},
    "abort": {"attempt": _text},
    "heartbeat": {"attempt": _text},
    "interrupt": {"attempt": _text},
}


def checked(message: Message) -> Message:
    """The message, with only the fields that its `op` has."""
    op = message.get("op")
    if not isinstance(op, str) or op not in _FIELDS:
        raise SyncError(f"The engine knows no message {str(op)[:40]!r}. Install one qrefit on both sides.")
    fields = _IN_ANY | _FIELDS[op]
    for field, check in fields.items():
        if not check(message.get(field)):
            raise SyncError(f"The message `{op}` has no valid `{field}`.")
    return {field: message.get(field) for field in ("op", *fields)}
