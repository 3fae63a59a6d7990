"""What `launch_args` tells the engine's processes. It travels as vLLM's `model_loader_extra_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qrefit._dialects import get_dialect
from qrefit._errors import RecipeError
from qrefit._recipe import Recipe

DIALECT = get_dialect("compressed-tensors")


@dataclass(frozen=True)
class Settings:
    """What `launch_args` has decided for an engine."""

    model: str
    revision: str | None  # A hub model's commit.
    recipe: Recipe  # The effective one.
    digest: str  # Of the manifest that the launcher resolved.
    prequantized: bool  # The checkpoint already has the recipe's formats.
    dummy: bool  # The engine is blocked until its first sync.

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"recipe": self.recipe._to_dict()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Settings":
        try:
            return cls(**{**fields, "recipe": Recipe._from_dict(fields["recipe"])})
        except (KeyError, TypeError) as error:
            raise RecipeError(
                "load_format is qrefit's, but model_loader_extra_config has lost qrefit's settings. "
                "Pass on what launch_args returns unchanged."
            ) from error
