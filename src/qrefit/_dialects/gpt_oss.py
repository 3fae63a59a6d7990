"""gpt-oss's own spelling of MXFP4: a layer's experts as whole stacks of `_blocks` and `_scales`."""

from dataclasses import dataclass
from typing import Any

from qrefit._dialects.dialect import BLOCKS, SCALES, Dialect, Tensors
from qrefit._manifest import EXPERT, Entry, Manifest

_BLOCK_BYTES = 16
UNREADABLE = (
    "Engines load a quantized gpt-oss only with the experts of every layer in MXFP4, and nothing else quantized."
)


@dataclass(frozen=True)
class GptOssDialect(Dialect):
    """It stands in for any dialect that is asked for, since engines read no other for this model."""

    name = "gpt-oss"

    def check(self, manifest: Manifest) -> None:
        """`own_dialect` has."""

    def spell(self, entry: Entry, parts: Tensors) -> Tensors:
        if entry.format is None:
            return super().spell(entry, parts)
        stem = entry.name.replace(f".{EXPERT}", "").removesuffix(".weight")
        return {stem + BLOCKS: parts["data"], stem + SCALES: parts["scale"]}

    def stored(self, entry: Entry, parts: Tensors) -> Tensors:
        if entry.format:
            blocks = parts["data"].unflatten(-1, (parts["scale"].shape[-1], _BLOCK_BYTES))
            parts = parts | {"data": blocks}
        return self.spell(entry, parts)

    def quantization_config(self, manifest: Manifest) -> dict[str, Any]:
        wide = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": wide}


def has_quantized_experts(manifest: Manifest) -> bool:
    """Whether this is gpt-oss, and some of its experts have a format."""
    is_gpt_oss = (manifest.config or {}).get("model_type") == "gpt_oss"
    return is_gpt_oss and any(entry.role == "expert" for entry in manifest.own)


def own_dialect(manifest: Manifest) -> Dialect | None:
    """None for any other model, and for formats that this spelling cannot express."""
    entries = manifest.own
    fits = all(e.format == ("mxfp4" if e.role == "expert" else None) and len(e.shape) < 3 for e in entries)
    return GptOssDialect() if fits and has_quantized_experts(manifest) else None
