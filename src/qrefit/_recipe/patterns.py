"""The entries of `ignore` and `frozen`: `re:` expressions, globs, and whole dotted name components."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qrefit._errors import RecipeError
from qrefit._recipe.expressions import Budget, compile_expression

MAX_PATTERNS = 200_000
MAX_PATTERN_LENGTH = 4096


def checked_patterns(setting: str, value: object) -> tuple[str, ...]:
    """A setting's patterns without repeats. A lone string is one pattern."""
    if value is None:
        return ()
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, Iterable) or isinstance(value, Mapping | bytes):
        raise RecipeError(f"`{setting}` is a {type(value).__name__}. Write a list of name patterns.")
    patterns: dict[str, None] = {}
    for index, pattern in enumerate(value):
        if index == MAX_PATTERNS:
            raise RecipeError(f"`{setting}` has over {MAX_PATTERNS:,} patterns. Cover them with a glob.")
        if not isinstance(pattern, str):
            raise RecipeError(
                f"Entry {index + 1} of `{setting}` is a {type(pattern).__name__}, not text. Put the pattern in quotes."
            )
        pattern = pattern.strip()
        if not pattern.removeprefix("re:").strip("."):
            raise RecipeError(f"Entry {index + 1} of `{setting}` is empty. Remove it, or write `*` for every layer.")
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise RecipeError(f"Entry {index + 1} of `{setting}` has over {MAX_PATTERN_LENGTH} characters. Split it.")
        try:
            _compile(pattern)
        except (ValueError, re.error) as error:
            raise RecipeError(
                f"`{setting}` has {pattern!r}, which is no regular expression that qrefit can use: {error}."
            ) from None
        patterns[pattern] = None
    return tuple(sorted(patterns) if isinstance(value, set | frozenset) else patterns)


@functools.lru_cache(maxsize=4096)
def _compile(pattern: str) -> Any:
    if pattern.startswith("re:"):
        return compile_expression(pattern[3:])
    if any(character in pattern for character in "*?["):
        # It is matched against ".name.", so the dots hold it to whole components. A glob never backtracks.
        return re.compile(fnmatch.translate(f"*.{pattern.strip('.')}.*"))
    return None


def _needed_component(glob: str) -> str:
    """One that every name which the glob matches has, or "". A number tells the most names apart."""
    literal = [] if "[" in glob else [part for part in glob.split(".") if "*" not in part and "?" not in part]
    return max(reversed(literal), key=str.isdecimal, default="")


class Patterns:
    """Matches names, and remembers which patterns have matched none so far."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._unused = dict.fromkeys(patterns)
        self._budget = Budget()
        self._expressions: list[tuple[str, Any]] = []
        self._globs: dict[str, list[tuple[int, str, re.Pattern[str]]]] = {}  # By `_needed_component`.
        # A checkpoint's ignore list may spell out thousands of names, so plain ones are looked up and not scanned.
        self._plain: dict[tuple[str, ...], list[str]] = {}
        for place, pattern in enumerate(patterns):
            compiled = _compile(pattern)
            if compiled is None:
                self._plain.setdefault(tuple(pattern.strip(".").split(".")), []).append(pattern)
            elif pattern.startswith("re:"):
                self._expressions.append((pattern, compiled))
            else:
                self._globs.setdefault(_needed_component(pattern), []).append((place, pattern, compiled))
        self._lengths = sorted({len(components) for components in self._plain})
        self._empty = not patterns

    def __bool__(self) -> bool:
        return not self._empty

    @property
    def unused(self) -> list[str]:
        return list(self._unused)

    def find(self, name: str) -> str | None:
        """A pattern that matches this tensor or module. An expression may match a tensor's module in its place."""
        module = name.rpartition(".")[0] if name.endswith((".weight", ".bias")) else name
        hits = [
            pattern
            for pattern, compiled in self._expressions
            if self._budget.matches(pattern, compiled, module) or self._budget.matches(pattern, compiled, name)
        ]
        components = tuple(name.split("."))
        globs = (glob for component in {"", *components} for glob in self._globs.get(component, ()))
        hits += [pattern for _, pattern, _ in sorted(glob for glob in globs if glob[2].match(f".{name}."))]
        for length in self._lengths:
            for start in range(len(components) - length + 1):
                hits += self._plain.get(components[start : start + length], ())
        for pattern in hits:
            self._unused.pop(pattern, None)
        return hits[0] if hits else None
