"""A recipe's `activations`: how kernels round the inputs of dense layers and of routed experts."""

from collections.abc import Mapping
from typing import Any, Final, Literal

from qrefit._errors import RecipeError

FLOAT_SCALES: Final = "float_scales"
TOKEN_SCALES: Final = "token_scales"
# The recipe's setting for each role of a manifest's entries.
SETTINGS: Final = {"linear": "linear", "expert": "moe"}

Rounding = bool | Literal["float_scales", "token_scales"]
Activations = Rounding | Mapping[str, Rounding]


class _Mixed(dict[str, Rounding]):
    """One value for `linear` and another for `moe`. It has a hash, as the recipe that holds it must."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def checked_activations(value: object) -> Activations:
    """The one spelling of a value. A mapping whose two values agree becomes that value."""
    if not isinstance(value, Mapping):
        return _checked("activations", value)
    if set(value) != set(SETTINGS.values()):
        raise RecipeError(
            f"`activations` has the keys {repr(list(value))[:80]}. Give one value, or one each for `linear` and `moe`."
        )
    return joined({key: _checked(f"activations.{key}", value[key]) for key in SETTINGS.values()})


def joined(by_setting: Mapping[str, Rounding]) -> Activations:
    """The value for a model, from those of the kinds of layer that it has quantized."""
    values = set(by_setting.values())
    return values.pop() if len(values) == 1 else _Mixed(by_setting)


def _checked(name: str, value: Any) -> Rounding:
    if isinstance(value, str) and (word := value.strip().lower()) in (FLOAT_SCALES, TOKEN_SCALES):
        return FLOAT_SCALES if word == FLOAT_SCALES else TOKEN_SCALES
    if not isinstance(value, bool):
        raise RecipeError(
            f"`{name}` is {repr(value)[:80]}. Write true or false, without quotes, or float_scales or token_scales."
        )
    return value
