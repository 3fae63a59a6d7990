"""Hooks that refuse the routes that would change weights, or keep their results, behind qrefit's back."""

from collections.abc import Callable
from typing import Any

from qrefit.engines.sglang._plugin import internals
from qrefit.engines.sglang._plugin.front import front_of

Original = Callable[..., Any]

_STOCK_UPDATE = "qrefit owns this engine's weights, and a stock update would corrupt them. Use qrefit.connect."
_RESET = "qrefit owns this engine's weights, and no sync restores all that a reset overwrites. Use link.verify."
_STORAGE = "qrefit cannot flush a KV cache outside the engine, so it would serve what old weights computed."


def _refusing(reply: Callable[[], Any]) -> Original:
    async def hook(original: Original, tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        return await original(tokenizer, *args, **kwargs) if front_of(tokenizer) is None else reply()

    return hook


async def _check_weights(original: Original, tokenizer: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    if front_of(tokenizer) is not None and obj.action not in internals.READING_CHECKS:
        return internals.refused_check(original, _RESET)
    return await original(tokenizer, obj, *args, **kwargs)


HOOKS: dict[str, Original] = {
    "stock_update": _refusing(lambda: (False, _STOCK_UPDATE)),
    "stock_reload": _refusing(lambda: (False, _STOCK_UPDATE, 0)),
    "check_weights": _check_weights,
    "attach_storage": _refusing(lambda: internals.refused_attachment(_STORAGE)),
}
