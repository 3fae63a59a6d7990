"""A link's settings, checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from qrefit._errors import RecipeError
from qrefit._transaction.messages import IN_FLIGHT, MAX_LEASE_SECONDS, PLACES, ROLLBACK_PLACES, is_count, is_limit


@dataclass(frozen=True)
class Options:
    """A link's settings. `connect` describes them. `image_on` is None unless syncs are staged."""

    bucket_bytes: int | None
    on_failure: str
    in_flight: str
    rollback_on: str
    image_on: str | None
    delta: bool
    transport: str
    lease_seconds: float
    drain_seconds: float | None
    api_key: str | None = field(repr=False)

    def __post_init__(self) -> None:
        self._require("on_failure", ("rollback", "block"))
        self._require("in_flight", IN_FLIGHT)
        self._require("rollback_on", ROLLBACK_PLACES)
        self._require("transport", ("auto", "cuda", "shm", "bytes", "broadcast", "nixl"))
        if self.image_on is not None:
            self._require("image_on", PLACES)
        if self.bucket_bytes is not None and not (is_count(self.bucket_bytes) and self.bucket_bytes > 0):
            raise RecipeError(f"bucket_bytes is {self.bucket_bytes!r}. Give a whole number of bytes, above 0.")
        if type(self.lease_seconds) not in (int, float) or not 0 < self.lease_seconds <= MAX_LEASE_SECONDS:
            raise RecipeError(f"lease_seconds is {self.lease_seconds!r}. Give 0 < seconds <= {MAX_LEASE_SECONDS}.")
        if not is_limit(self.drain_seconds):
            raise RecipeError(f"drain_seconds is {self.drain_seconds!r}. Give seconds above 0, or None for no limit.")

    def _require(self, name: str, choices: Sequence[str]) -> None:
        if getattr(self, name) not in choices:
            raise RecipeError(f"{name} is {getattr(self, name)!r}. Choose one of {', '.join(choices)}.")
