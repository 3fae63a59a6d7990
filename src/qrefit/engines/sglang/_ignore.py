"""Ignore lists under which SGLang's own matching leaves exactly the manifest's unquantized layers alone.

SGLang matches against its own module prefixes. They have fused names, and begin otherwise than the checkpoint's in some
models: Mixtral's lack `model.`, and multimodal models move `language_model.` around.
"""

import os
import re
from typing import Any

from qrefit._dialects import SGLangDialect, unquantized_modules
from qrefit._dialects.gpt_oss import own_dialect
from qrefit._errors import RecipeError
from qrefit._manifest import Manifest, naming

# From the name of the stack of layers on, such as `layers.3.mlp.gate`.
_TAIL = re.compile(r"(?:^|\.)([^.]+\.\d+\..+)$")
# ModelOpt's matching takes an entry that ends in one of these to mean that projection in every layer.
_EVERY_LAYER = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


def quantization_config(manifest: Manifest, dialect: SGLangDialect) -> dict[str, Any] | None:
    if own := own_dialect(manifest):
        return own.quantization_config(manifest)
    config = dialect.for_formats(manifest).quantization_config(manifest)
    if config is None:
        return None
    quantized = {naming.experts_of(e) or naming.module_of(e.name) for e in manifest.entries if e.format}
    kept = unquantized_modules(manifest)
    aliases = _aliases(manifest, kept, quantized)
    if "ignored_layers" in config:
        if extra := os.environ.get("SGLANG_FP8_IGNORED_LAYERS"):
            raise RecipeError(
                f"SGLANG_FP8_IGNORED_LAYERS={extra} would leave layers alone that the trainer quantizes. "
                "Unset it, and list them in the recipe's ignore."
            )
        # SGLang reads the second key only where the first is empty.
        config.pop("modules_to_not_convert", None)
        key, spelled = "ignored_layers", aliases
    elif config["quant_method"] == "compressed-tensors":
        # A plain name matches as a dotted suffix, but never a module inside it.
        leaves = {alias for alias in aliases if _TAIL.search(alias) and not alias.endswith(".experts")}
        key, spelled = "ignore", [a if a in leaves else rf"re:(.*\.)?{re.escape(a)}(\..*)?$" for a in aliases]
    else:
        _refuse_partly_ignored(kept, quantized)
        key, spelled = "ignore", [*aliases, *(f"*.{alias}" for alias in aliases if alias.endswith(".experts"))]
    return config | {key: list(dict.fromkeys([*config[key], *spelled]))}


def _aliases(manifest: Manifest, kept: list[str], quantized: set[str]) -> list[str]:
    """Further names for the kept modules, none of which could also mean a quantized one."""
    plain = (entry for entry in manifest.entries if entry.format is None and entry.role != "expert")
    fused = [entry.group for entry in plain if entry.group]
    fused_quantized = {entry.group for entry in manifest.entries if entry.format and entry.group}
    taken_tails = {_tail(name) for name in quantized | fused_quantized}
    taken_parts = {part for name in quantized for part in name.split(".")}
    aliases = []
    for name in dict.fromkeys([*kept, *fused]):
        tail = _tail(name)
        # A tower's modules have other names in SGLang altogether, so it is named as a whole.
        above = name.removesuffix(tail).split(".")
        if tower := next((part for part in above if part and part not in taken_parts), None):
            aliases.append(tower)
        else:
            aliases.append(name if tail in taken_tails else tail)
    return list(dict.fromkeys(aliases))


def _tail(name: str) -> str:
    match = _TAIL.search(name)
    return match[1] if match else name.rpartition(".")[2]


def _refuse_partly_ignored(kept: list[str], quantized: set[str]) -> None:
    for leaf in _EVERY_LAYER:
        if any(name.endswith(f".{leaf}") for name in kept) and any(name.endswith(f".{leaf}") for name in quantized):
            raise RecipeError(
                f"With NVFP4, SGLang leaves {leaf} in full precision in all layers or in none. "
                f"Add {leaf!r} to the recipe's ignore."
            )
