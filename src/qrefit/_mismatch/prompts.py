"""Prompts: the built-in ones, and those of a text or JSON Lines file."""

import json
import re
import unicodedata
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qrefit._errors import QrefitError
from qrefit._text import decode

MAX_BYTES = 256 << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# In order of preference: data sets that have both keep the answer in `messages` and `text`.
_KEYS = ("input_ids", "prompt", "question", "problem", "instruction", "messages", "text")

# Openings to continue, so that they suit base and chat models alike.
OPENINGS = (
    "To find the area of a triangle from its three sides, we",
    "A train covers 180 km in two hours. Its average speed is",
    "Suppose that n is an odd integer. Then n squared",
    "The probability of rolling two sixes in a row is small because",
    "We solve 3x + 7 = 22 step by step. First,",
    "A shop sells pens at 4 dollars each. If Mia buys",
    "The derivative of a product of two functions can be found by",
    "There are infinitely many primes. To see why,",
    "def merge_sorted(left, right):\n    result = []\n",
    "class Queue:\n    def __init__(self, capacity):\n",
    "SELECT name, COUNT(*) FROM orders",
    "// Returns the index of the largest element.\nint",
    "A hash table is faster than a list when",
    "The test failed only on Tuesdays, and the reason was",
    "To undo the last commit without losing its changes,",
    "When two threads write to the same variable,",
    "The sky is blue by day and red at sunset because",
    "A vaccine trains the immune system by",
    "Ice floats on water, which matters for lakes because",
    "The main difference between a planet and a star is",
    "After the printing press spread through Europe,",
    "When a central bank raises interest rates,",
    "The longest rivers of Africa shaped trade by",
    "One argument against judging acts by their results is",
    "The lighthouse keeper had not seen a ship for years, until",
    "She opened the letter, read the first line, and",
    "Dear neighbours, I am writing to let you know that",
    "For a good lentil soup, start by",
    "If you have only two days in Lisbon,",
    "Le matin, quand la ville se réveille,",
    "Die wichtigste Regel beim Schach ist,",
    "La mejor manera de aprender un idioma es",
)


@dataclass(frozen=True)
class Prompt:
    """Text, chat messages, or token ids, and where to find it in a message."""

    content: str | list[dict[str, Any]] | list[int]
    where: str


def read_prompts(file: Path) -> list[Prompt]:
    """A prompt for each line that is not blank. The suffix or the first line tells JSON from text."""
    text = _text(file)
    lines = [(number, line) for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip()]
    if not lines:
        raise QrefitError(f"{file} holds no prompts. Write one on each line.")
    if file.suffix.lower() not in _JSON_SUFFIXES and not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return [Prompt(line.strip(), f"{file}, line {number}") for number, line in lines]
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    if isinstance(document, list) and document and not _is_chat(document) and not _is_tokens(document):
        return [_prompt(record, f"{file}, item {number}") for number, record in enumerate(document, 1)]
    if document is not None:
        return [_prompt(document, str(file))]
    return [_line(line, f"{file}, line {number}") for number, line in lines]


def _text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise QrefitError(f"Cannot read the prompts in {file}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise QrefitError(f"{file} is over {MAX_BYTES >> 20} MiB. A few hundred prompts are enough: keep its head.")
    text, encoding = decode(data)
    if encoding is None or "\0" in text:
        raise QrefitError(f"{file} is not text. Save the prompts as UTF-8 text or JSON Lines.")
    if not encoding.startswith("utf"):
        warnings.warn(f"{file} is not UTF-8, and is read as {encoding.capitalize()}.", stacklevel=3)
    # Files that were joined have a byte order mark at each seam.
    return unicodedata.normalize("NFC", re.sub(r"(?m)^\ufeff+", "", text).rstrip("\x1a"))


def _line(line: str, where: str) -> Prompt:
    try:
        return _prompt(json.loads(line), where)
    except RecursionError:
        raise QrefitError(f"{where} nests too deeply to be a prompt.") from None
    except ValueError as error:
        reason = getattr(error, "msg", error)
        raise QrefitError(f"{where} is not JSON ({reason}). Write one object a line, or use plain text.") from None


def _prompt(record: Any, where: str) -> Prompt:
    if isinstance(record, dict):
        fields = _lowered(record)
        key = next((key for key in _KEYS if fields.get(key) is not None), None)
        if key is None:
            raise QrefitError(f"{where} has no prompt. Name its field one of {', '.join(_KEYS)}.")
        record = fields[key]
        if key == "instruction" and isinstance(record, str) and isinstance(given := fields.get("input"), str):
            record = f"{record}\n\n{given}" if given.strip() else record
    if isinstance(record, str) and record.strip():
        return Prompt(record, where)
    if _is_tokens(record):
        return Prompt(record, where)
    if _is_chat(record):
        messages = [message | {"role": message["role"].strip().lower()} for message in map(_lowered, record)]
        while messages and messages[-1]["role"] == "assistant":  # The answer is what the engine is to sample.
            messages.pop()
        if messages:
            return Prompt(messages, where)
    raise QrefitError(f"{where} has no usable prompt. Give text, messages with a role and content, or token ids.")


def _lowered(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def _is_tokens(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return False
    return all(isinstance(item.get("role"), str) and "content" in item for item in map(_lowered, value))
