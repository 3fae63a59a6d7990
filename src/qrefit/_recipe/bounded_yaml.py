"""Reads a YAML or JSON file, within limits on its size, its nesting and what its aliases expand to."""

import json
import os
from typing import Any

import yaml

from qrefit._errors import RecipeError
from qrefit._text import decode

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Counts an alias as all that it stands for, before anything is expanded."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._sizes: dict[int, tuple[int, int]] = {}  # A finished node's values and height.

    def compose_node(self, parent: Any, index: Any) -> Any:
        before = self._values
        self._depth += 1
        self._check(self._depth)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if id(node) not in self._sizes:
            if node.end_mark is None:
                raise RecipeError("An alias refers to the value that contains it. Write the value out.")
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                _refuse_repeated_keys(node)
                children = [child for pair in children for child in pair]
            height = 1 + max((self._sizes[id(child)][1] for child in children), default=0)
            self._sizes[id(node)] = (self._values - before + 1, height)
        values, height = self._sizes[id(node)]
        self._values = before + values
        self._check(self._depth + height)
        return node

    def _check(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise RecipeError(f"The file nests deeper than {MAX_DEPTH} levels. Check that it is a recipe.")
        if self._values > MAX_VALUES:
            raise RecipeError(f"The file holds over {MAX_VALUES:,} values, counting aliases. Keep only the recipe.")


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                raise RecipeError(f"Line {key.start_mark.line + 1} sets `{key.value[:80]}` a second time. Keep one.")
            seen.add(key.value)


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """The file's one document."""
    text = _read_text(path)
    if "\t" in text and _is_json(text):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not.
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise RecipeError(
            f"Line {line} is not valid YAML: {error.problem}. Indent with spaces, and put patterns in single quotes."
        ) from None
    except RecipeError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise RecipeError(f"The file is not valid YAML: {str(error).splitlines()[0]}.") from None
    except (LookupError, AttributeError):
        raise RecipeError("The file is not valid YAML: a value does not fit its `!!` tag. Remove the tag.") from None
    if len(documents) > 1:
        raise RecipeError(f"The file holds {len(documents)} YAML documents. Keep one.")
    return documents[0] if documents else None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _read_text(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise RecipeError(f"That is a {type(path).__name__}. Give the path of a YAML file.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"The recipe cannot be read: {error.strerror}. Give the path of a YAML file.") from None
    if len(raw) > MAX_BYTES:
        raise RecipeError(f"The file is larger than {MAX_BYTES >> 20} MiB. Check that it is a recipe.")
    text, _ = decode(raw)
    return text.replace("\N{NO-BREAK SPACE}", " ")
