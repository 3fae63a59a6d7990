"""The projections that stay wide, or unquantized, whatever the recipe says, since no engine serves them otherwise."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from qrefit._formats import FORMATS, Format
from qrefit._manifest import naming
from qrefit._manifest.entry import Entry

READ = "the model reads its weight directly"
_UNQUANTIZED = "engines build it unquantized"
# Fused modules whose two sections are equally large, so that each tensor's own shape tells.
_HALVED = ("in_proj_ba", "gate_up_proj")


@dataclass(frozen=True)
class _Rule:
    modules: str  # An expression for the end of the module's name.
    reason: str
    takes: Callable[[Format], bool] = lambda format: False  # Whether it can have this format all the same.


_RULES = (
    _Rule(r"indexer\.(\w+\.)?weights_proj", _UNQUANTIZED),
    _Rule(r"compressor\.(wkv|wgate|kv_proj|gate_proj)", _UNQUANTIZED),
    _Rule(r"hyper_connection\.\w+", _UNQUANTIZED),
    _Rule(
        r"indexer\.wk|attn\.(wo_a|o_a_proj)", "engines take it only in block FP8", lambda format: format.name == "fp8"
    ),
    _Rule(r"attn\.(wq_a|wkv)", "engines fuse it without a shared global scale", lambda format: not format.has_global),
    # `uses` finds these two as well, but only in a model that transformers knows, and in some of its versions.
    _Rule(r"(mamba|mixer)\.dt_proj", READ),
    _Rule(r"router_\w+", naming.ROUTER),
)
_COMPILED = tuple((re.compile(rf"(?:^|[._])(?:{rule.modules})$"), rule) for rule in _RULES)


def why_wide(entry: Entry, format: str) -> str | None:
    """The reason, if this entry cannot have this format."""
    if entry.role != "linear":
        return None
    module = naming.module_of(entry.name)
    for expression, rule in _COMPILED:
        if not rule.takes(FORMATS[format]) and expression.search(module):
            return rule.reason
    if (entry.group or module).endswith(_HALVED):
        rows, height = entry.shape[0] // (1 if entry.group else 2), FORMATS[format].block[0]
        if rows < height:
            return f"its fused sections of {rows} rows are smaller than {format}'s blocks of {height}"
    return None
