"""Speculative decoding: finds the draft that a launch serves. It loads as it is stored, whatever the recipe."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qrefit._errors import RecipeError
from qrefit._folders import pinned
from qrefit._manifest import Manifest, draft, naming
from qrefit._manifest.inventory import Shapes
from qrefit._manifest.locate import checkpoint_shapes

ALGORITHM, PATH = "speculative_algorithm", "speculative_draft_model_path"
WITH_WEIGHTS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")


@dataclass(frozen=True)
class Draft:
    """A launch's draft. `shapes` has the names that a trainer uses, and is empty if there are no safetensors files."""

    algorithm: str
    shapes: Shapes
    in_layers: bool  # SGLang makes a model of each of its layers.

    @classmethod
    def find(cls, manifest: Manifest, arguments: Mapping[str, Any]) -> "Draft | None":
        """`arguments` are SGLang's."""
        algorithm = str(arguments.get(ALGORITHM) or "").upper()
        if algorithm not in WITH_WEIGHTS:
            return None
        path = pinned(arguments.get(PATH) or arguments["model_path"])
        is_own = path == pinned(arguments["model_path"])
        stored = checkpoint_shapes(path, arguments.get("revision" if is_own else "speculative_draft_model_revision"))
        shapes = {name: each for name, each in stored.items() if draft.is_embedded(manifest, name)}
        if algorithm == "STANDALONE" or not (shapes or is_own):
            shapes = {draft.PREFIX + name: each for name, each in stored.items()}
        elif stored and not shapes:
            raise RecipeError(
                f"{path} holds no draft layers, so SGLang would guess with uninitialized ones. "
                f"Start from a checkpoint that has them, or give {PATH}."
            )
        return cls(algorithm, shapes, bool(arguments.get("enable_multi_layer_eagle")))

    @property
    def why_frozen(self) -> str | None:
        """Why no sync can refit it, if none can."""
        if not self.shapes:
            return "its checkpoint has no safetensors files"
        if not draft.is_refittable(self.shapes):
            return "it is stored in another format than full precision or block FP8"
        return "SGLang makes a model of each of its layers" if self.in_layers else None

    def added_to(self, manifest: Manifest) -> Manifest:
        if self.why_frozen:
            return manifest
        shares = self.algorithm != "STANDALONE"
        shared = {naming.EMBEDDING: shares, naming.HEAD: shares and self.algorithm != "EAGLE3"}
        return draft.with_draft(manifest, self.shapes, shared)


def draft_arguments(manifest: Manifest, arguments: Mapping[str, Any], *, widens: bool) -> tuple[dict[str, Any], bool]:
    """What to add to a launch, and whether its draft is known to be in full precision.

    `widens` says that the checkpoint is in FP8, and the model is served in another format.
    """
    if not isinstance(arguments.get(PATH), str | os.PathLike | None):
        raise RecipeError(f"{PATH} must be text, not {repr(arguments[PATH])[:60]}.")
    if (found := Draft.find(manifest, arguments)) is None:
        return {}, False
    if (arguments.get("pp_size") or 1) > 1:
        raise RecipeError(
            "qrefit cannot refit an engine with a draft and pipeline stages: the draft would keep a copy of the first "
            f"stage's embedding. Leave out pp_size, or use {ALGORITHM}='NGRAM'."
        )
    if (method := arguments.get("speculative_draft_model_quantization")) not in (None, "unquant"):
        raise RecipeError(
            f"A draft is served as it is stored. Leave out speculative_draft_model_quantization={method!r}."
        )
    found.added_to(manifest)
    added: dict[str, Any] = {PATH: pinned(arguments[PATH])} if arguments.get(PATH) else {}
    wide = bool(found.shapes) and draft.is_wide(found.shapes)
    if widens and not wide:
        raise RecipeError(
            "SGLang would load the quantized draft in the model's new format. Convert the checkpoint with "
            "`qrefit export` first, which leaves the draft in full precision."
        )
    has_quantized_experts = any(entry.format and entry.role == "expert" for entry in manifest.entries)
    if wide and has_quantized_experts and arguments.get("moe_a2a_backend") in (None, "none"):
        # It would take the model's back end, which was chosen for another format.
        added["speculative_moe_runner_backend"] = arguments.get("speculative_moe_runner_backend") or "triton"
    return added, wide
