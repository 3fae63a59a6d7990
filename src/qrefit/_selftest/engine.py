"""What the self-test needs from an engine."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from qrefit._dialects import Dialect
from qrefit._recipe import Recipe


@dataclass(frozen=True)
class Launch:
    """How an engine starts on one checkpoint."""

    arguments: dict[str, Any]
    recipe: Recipe  # The effective one.
    dialect: Dialect  # That of a checkpoint for its cold load.
    backends: dict[str, str]


class Engine(Protocol):
    """One kind of engine. It is pickled for each worker."""

    name: str  # As `--engine` has it.
    title: str
    version: str
    ranks_flag: str  # The argument that sets the number of tensor-parallel ranks.

    def is_on_cpu(self, flags: Mapping[str, Any]) -> bool:
        """Raises if it is to run on a GPU, and there is none."""

    def small(self, *, cpu: bool) -> dict[str, Any]:
        """Arguments under which three engines fit side by side."""

    def launch(self, folder: Path, recipe: Recipe, flags: Mapping[str, Any]) -> Launch: ...

    def environment(self, order: Path) -> dict[str, str]:
        """Variables for the worker that reads this file."""

    def running(self, arguments: Mapping[str, Any]) -> AbstractContextManager[Any]:
        """Starts it in this process, and gives what `connect` takes."""

    def decode(self, running: Any, prompt: list[int], steps: int) -> list[list[Any]]:
        """The `[logprob, token]` of each greedy step."""
