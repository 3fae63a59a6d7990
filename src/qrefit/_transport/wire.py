"""The wire format: a JSON message, and for some buckets raw bytes behind it. Nothing is ever pickled."""

import json
import struct
from typing import Any, Protocol

import xxhash

from qrefit._errors import SyncError

VERSION = 1
MAX_MESSAGE_BYTES = 32 << 20
_HEADER = struct.Struct("<4sIIQQ")
_MAGIC = b"QRFT"
HEADER_BYTES = _HEADER.size

Message = dict[str, Any]
Payload = memoryview | bytes | bytearray


class Endpoint(Protocol):
    """An engine, as a link sees it. A refusal is a reply with `error`; a failure to get any reply is an `OSError`."""

    name: str

    def call(self, message: Message, payload: Payload = b"") -> Message: ...

    def close(self) -> None: ...


def _checksum(text: Payload, payload: Payload) -> int:
    digest = xxhash.xxh3_64(text)
    digest.update(payload)
    return digest.intdigest()


def frame(message: Message, payload: Payload) -> bytes:
    """All that goes in front of the payload. Padding keeps the payload aligned."""
    text = json.dumps(message, separators=(",", ":")).encode()
    text += b" " * (-(HEADER_BYTES + len(text)) % 64)
    return _HEADER.pack(_MAGIC, VERSION, len(text), len(payload), _checksum(text, payload)) + text


def frame_size(header: Payload, max_payload: int) -> int:
    """Judges a frame by its first `HEADER_BYTES`, before the rest is read."""
    if len(header) < HEADER_BYTES or bytes(header[:4]) != _MAGIC:
        raise SyncError("This is not a qrefit message.")
    _, version, text_size, payload_size, _ = _HEADER.unpack_from(header)
    if version != VERSION:
        raise SyncError(
            f"The trainer speaks wire format {version} and the engine {VERSION}. Install one qrefit in both."
        )
    if text_size > MAX_MESSAGE_BYTES or payload_size > max_payload:
        raise SyncError(f"A message of {text_size + payload_size} bytes is larger than this model can need.")
    return int(HEADER_BYTES + text_size + payload_size)


def unframe(body: Payload, max_payload: int) -> tuple[Message, memoryview]:
    if frame_size(body, max_payload) != len(body):
        raise SyncError("A message is not as long as its header says.")
    _, _, text_size, _, checksum = _HEADER.unpack_from(body)
    rest = memoryview(body)[HEADER_BYTES:]
    text, payload = rest[:text_size], rest[text_size:]
    if _checksum(text, payload) != checksum:
        raise SyncError("A message was damaged on its way: its checksum is wrong.")
    try:
        message = json.loads(bytes(text))
    except (ValueError, RecursionError) as error:
        raise SyncError("A message is not valid JSON.") from error
    if not isinstance(message, dict):
        raise SyncError("A message is not a JSON object.")
    return message, payload
