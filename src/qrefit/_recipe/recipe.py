"""Which layers get which format."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from qrefit._errors import RecipeError
from qrefit._formats import FORMATS, families
from qrefit._formats.nvfp4 import PER_TOKEN
from qrefit._recipe.activations import FLOAT_SCALES, SETTINGS, TOKEN_SCALES, Activations, Rounding, checked_activations
from qrefit._recipe.files import read_settings
from qrefit._recipe.patterns import checked_patterns

_FULL_PRECISION = ("", "none", "null", "bf16", "bfloat16")


@dataclass(frozen=True)
class Recipe:
    """Which layers get which format: `fp8`, `mxfp8`, `mxfp4`, `nvfp4`, `int4`, or `None` for full precision.

    Args:
        linear: The format of the language model's projections, shared experts included.
        moe: The format of the routed experts.
        ignore: Layers that stay in full precision: `re:` expressions, globs, or whole dotted name components.
        scale_rule: `floor`, `round_up` or `even`, for those of the two formats that have that rule.
        activations: False for weight-only kernels. `"float_scales"` for FP8 and MXFP8 on kernels that do not round the
            scales of activations to powers of two. `"token_scales"` for NVFP4 with a global scale for each token.
            Where an engine's kernels differ, `{"linear": ..., "moe": ...}`.
        frozen: Patterns for the tensors that the trainer never sends. They keep the checkpoint's values.
        group_size: How many weights of a row share a scale in `int4`: 32, or 128.
    """

    linear: str | None = None
    moe: str | None = None
    ignore: Sequence[str] = ()
    _: KW_ONLY
    scale_rule: str | None = None
    activations: Activations = True
    frozen: Sequence[str] = ()
    group_size: int | None = None
    # What a verl file's `qat` block covers. Only a model can tell whether that is what the rollout covers.
    _qat: "Recipe | None" = field(default=None, init=False, repr=False, compare=False)
    # In an engine's recipe, the layers that it holds quantized. Its checkpoint may have some that would stay wide.
    _stored: frozenset[str] = field(default=frozenset(), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for setting in ("linear", "moe"):
            object.__setattr__(self, setting, _checked_format(setting, getattr(self, setting)))
        self._settle_groups()
        for setting in ("ignore", "frozen"):
            object.__setattr__(self, setting, checked_patterns(setting, getattr(self, setting)))
        object.__setattr__(self, "activations", checked_activations(self.activations))
        if self.scale_rule is not None:
            object.__setattr__(self, "scale_rule", self._checked_rule())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        """Reads a YAML or JSON file: either this class's arguments, or a verl configuration."""
        try:
            return cls._from_dict(read_settings(path))
        except RecipeError as error:
            raise RecipeError(f"{path}: {error}") from None

    def _settle_groups(self) -> None:
        """A variant's own name stands for its family and its size. The usual size is None."""
        named = [FORMATS[name] for name in (self.linear, self.moe) if name and FORMATS[name].variant_of]
        size = self.group_size or next((format.block[1] for format in named if format.name != format.family), None)
        sizes = [format.block[1] for format in FORMATS.values() if named and format.family == named[0].family]
        if self.group_size is not None and (type(self.group_size) is not int or size not in sizes):
            remedy = f"Write {' or '.join(map(str, sizes))}." if sizes else "No format of this recipe has groups."
            raise RecipeError(f"`group_size` is {repr(self.group_size)[:80]}. {remedy}")
        if len({format.block for format in named}) > 1 or any(f.name != f.family and f.block[1] != size for f in named):
            raise RecipeError("A recipe has one size of groups. Write `int4`, and give `group_size`.")
        object.__setattr__(self, "group_size", None if size in sizes[:1] else size)
        for setting in ("linear", "moe"):
            object.__setattr__(self, setting, (name := getattr(self, setting)) and FORMATS[name].family)

    def _format(self, setting: str) -> str | None:
        """The format of `linear` or `moe`, as a manifest names it."""
        family: str | None = getattr(self, setting)
        variants = (each for each in FORMATS.values() if family and each.variant_of == family)
        return next((each.name for each in variants if each.block[1] == self.group_size), family)

    def _checked_rule(self) -> str:
        rule = str(self.scale_rule).strip().lower().replace("-", "_")
        formats = [FORMATS[name] for name in dict.fromkeys((self.linear, self.moe)) if name]
        if any(rule in format.rules for format in formats):
            return rule
        offers = "; ".join(f"{format.name} has {', '.join(format.rules) or 'none'}" for format in formats)
        raise RecipeError(
            f"No format of this recipe has the scale rule {self.scale_rule!r}: {offers or 'it has no format'}. "
            "Choose another, or leave `scale_rule` out."
        )

    def _rule(self, format: str) -> str:
        """The scale rule of one of the recipe's formats."""
        return FORMATS[format].rule(self.scale_rule if self.scale_rule in FORMATS[format].rules else None)

    def _warn_unused(self, stacklevel: int) -> None:
        """For a model in which the recipe has found nothing to quantize."""
        if self.linear or self.moe:
            warnings.warn(
                "The recipe quantizes no layer of this model. `qrefit plan` says why.", stacklevel=stacklevel + 1
            )

    def _rounding(self, role: str) -> Rounding:
        """`activations` for the layers of one role: `linear` or `expert`."""
        return self.activations[SETTINGS[role]] if isinstance(self.activations, Mapping) else self.activations

    def _input_rule(self, format: str, role: str = "linear") -> str | None:
        """The scale rule of those layers' activations, or None if they are left alone."""
        rounding = not FORMATS[format].weight_only and self._rounding(role)
        if rounding == FLOAT_SCALES and FORMATS[format].on_block_fp8_kernels:
            return "amax"
        if rounding == TOKEN_SCALES and FORMATS[format].has_global:
            return PER_TOKEN
        return self._rule(format) if rounding else None

    def _with_activations(self, activations: Activations) -> "Recipe":
        """Unlike `dataclasses.replace`, this keeps the check of a `qat` block."""
        return self._from_dict(self._to_dict() | {"activations": activations})

    def _ignoring(self, patterns: Sequence[str]) -> "Recipe":
        """The same with more patterns in `ignore`, and in that of its `qat` block."""
        recipe = copy.copy(self)
        object.__setattr__(recipe, "ignore", checked_patterns("ignore", (*self.ignore, *patterns)))
        object.__setattr__(recipe, "_qat", self._qat and self._qat._ignoring(patterns))
        return recipe

    def _with_stored(self, names: frozenset[str]) -> "Recipe":
        recipe = copy.copy(self)
        object.__setattr__(recipe, "_stored", names)
        return recipe

    def _to_dict(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "linear": self.linear,
            "moe": self.moe,
            "ignore": list(self.ignore),
            "scale_rule": self.scale_rule,
            "activations": self.activations,
            "frozen": list(self.frozen),
        }
        if self.group_size:  # An earlier release reads the others.
            settings["group_size"] = self.group_size
        return settings if self._qat is None else settings | {"qat": self._qat._to_dict()}

    @classmethod
    def _from_dict(cls, settings: Mapping[str, Any]) -> "Recipe":
        arguments = dict(settings)
        qat = arguments.pop("qat", None)
        try:
            recipe = cls(**arguments)
            object.__setattr__(recipe, "_qat", None if qat is None else cls(**qat))
        except TypeError as error:
            raise RecipeError(f"The recipe is malformed: {error}. Use one version of qrefit on both sides.") from None
        return recipe


def _checked_format(setting: str, value: object) -> str | None:
    name = str(value).strip().lower()
    if name in _FULL_PRECISION:
        return None
    if name not in FORMATS:
        raise RecipeError(
            f"`{setting}` is {repr(value)[:80]}, which is no format. Write one of {', '.join(families())}, "
            "or none for full precision."
        )
    return name
