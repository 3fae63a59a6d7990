"""Users' regular expressions, with the meaning that they have in `re`, and a bound on the time that they take.

`re` cannot be interrupted, and `regex` can. It reads a little more into a pattern than `re` does, and unrolls repeats.
"""

import re
import time
import warnings

import regex

from qrefit._errors import RecipeError

MAX_UNROLLED = 100_000
# All the expressions of one list may take this long together, and each match adds to that. One needs microseconds.
SPARE_SECONDS = 2.0
SECONDS_A_MATCH = 50e-6

_TOKEN = re.compile(
    r"\\N\{[^}]*\}|\\.|\(\?#[^)]*\)|(?P<set>\[\^?\]?(?:\\.|[^\]\\])*\])|\{(?=[\d,])(?P<least>\d*)(?:,\d*)?\}|.",
    re.DOTALL,
)


def compile_expression(text: str) -> regex.Pattern:
    """Raises ValueError, with the reason, for what `re` refuses and for what is too large."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Of the syntax that is escaped below.
            re.compile(text)
        tokens = list(_TOKEN.finditer(text))
        if _unrolled_size(tokens) > MAX_UNROLLED:
            raise ValueError("its repeats make it far longer than any name")
        return regex.compile("".join(map(_literally, tokens)), regex.VERSION0)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _literally(token: re.Match[str]) -> str:
    """To `regex`, `x{i}` is a fuzzy match and `[[:digit:]]` a class. To `re` those brackets are just characters."""
    if token["set"]:
        return "[" + re.sub(r"\\.|\[", lambda part: r"\[" if part[0] == "[" else part[0], token[0][1:])
    return r"\{" if token[0] == "{" else token[0]


def _unrolled_size(tokens: list[re.Match[str]]) -> int:
    groups, last = [0], 0  # The size so far of each open group, and that of the item before this token.
    for token in tokens:
        if token[0] == "(":
            groups.append(0)
            continue
        if token[0] == ")" and groups[1:]:
            last = groups.pop()
        elif token[0] == "+" or token["least"]:
            last *= int(token["least"] or 1)
        else:
            last = 1
        groups[-1] += last
    return sum(groups)


class Budget:
    """The processor time that is left for matching one list of expressions."""

    def __init__(self) -> None:
        self._seconds = SPARE_SECONDS

    def matches(self, pattern: str, compiled: regex.Pattern, name: str) -> bool:
        start = time.thread_time()
        try:
            # Its clock counts every thread of the process, so it is only the last resort.
            found = compiled.match(name, timeout=2 * SPARE_SECONDS) is not None
            self._seconds += SECONDS_A_MATCH - (time.thread_time() - start)
        except TimeoutError:
            self._seconds = -1
        if self._seconds < 0:
            raise RecipeError(
                f"The pattern {pattern[:200]!r} backtracks too long on names such as {name}. "
                "Take out repeats that can match the same text, such as `(.*)*`, or write a glob."
            )
        return found
