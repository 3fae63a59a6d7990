"""What `launch_args` tells the plugin inside the engine. It travels in SGLang's own arguments, to every rank."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qrefit._errors import RecipeError
from qrefit._recipe import Recipe
from qrefit._recipe.activations import Activations, checked_activations

# Listed in `custom_weight_loader`, this marks an engine as launched by qrefit.
LOADER = "qrefit.engines.sglang._plugin.load_weights"
# The key in `json_model_override_args`.
KEY = "qrefit"


@dataclass(frozen=True)
class Settings:
    """What `launch_args` has decided for an engine."""

    recipe: Recipe  # The effective one.
    digest: str  # Of the manifest that the launcher resolved.
    mxfp8_as_fp8: bool = False  # MXFP8 is served as 1x32 block FP8, with float32 scales.
    prequantized: bool = False  # The checkpoint on disk is already quantized.
    weight_only: tuple[str, ...] = ()  # Formats whose kernel in this engine leaves activations alone.
    kernels: Activations | None = None  # What its kernels do with activations, where the recipe says otherwise.
    wide_draft: bool = False  # It has a draft that is stored in full precision.
    wide: Mapping[str, str] = field(default_factory=dict)  # As in Manifest.

    def to_json(self) -> dict[str, Any]:
        return {
            "recipe": self.recipe._to_dict(),
            "mxfp8_as_fp8": self.mxfp8_as_fp8,
            "digest": self.digest,
            "prequantized": self.prequantized,
            "weight_only": list(self.weight_only),
            "kernels": self.kernels,
            "wide_draft": self.wide_draft,
            "wide": dict(self.wide),
        }

    @classmethod
    def from_server_args(cls, server_args: Any) -> "Settings | None":
        """The settings in SGLang's `ServerArgs`, or None if qrefit did not launch this engine."""
        if not is_ours(server_args):
            return None
        try:
            fields = json.loads(server_args.json_model_override_args)[KEY]
            return cls(
                recipe=Recipe._from_dict(fields["recipe"]),
                digest=fields["digest"],
                mxfp8_as_fp8=fields["mxfp8_as_fp8"],
                prequantized=fields["prequantized"],
                weight_only=tuple(fields["weight_only"]),
                kernels=kernels_of(fields),
                wide_draft=fields.get("wide_draft", False),
                wide=fields.get("wide", {}),
            )
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise RecipeError(
                "custom_weight_loader names qrefit's loader, but json_model_override_args has lost qrefit's settings. "
                "Give your own overrides to launch_args, and pass on what it returns unchanged."
            ) from error


def is_ours(server_args: Any) -> bool:
    """Whether qrefit launched the engine that has these `ServerArgs`."""
    return LOADER in (server_args.custom_weight_loader or ())


def serves_lora(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("enable_lora") or (arguments.get("lora_paths") and arguments.get("enable_lora") is None))


def has_attention_groups(server_args: Any) -> bool:
    return (getattr(server_args, "attn_dp_size", None) or 1) > 1 or bool(getattr(server_args, "enable_dp_attention", 0))


def groups_hear_apart(server_args: Any) -> bool:
    """Whether each attention group gets a control message in a step of its own."""
    return has_attention_groups(server_args) and bool(server_args.enable_dp_attention_local_control_broadcast)


def kernels_of(fields: Mapping[str, Any]) -> Activations | None:
    """`Settings.kernels`, from what `to_json` wrote."""
    return None if fields.get("kernels") is None else checked_activations(fields["kernels"])
