"""What runs inside SGLang. Its hooks are applied in every engine, and act only in one that qrefit launched.

`front` is the transaction's host in the tokenizer's process, and `worker` a rank in each scheduler's. All that
depends on a version's private names is in `internals`.
"""

from typing import Any


def register() -> None:
    """SGLang's entry point."""
    from qrefit.engines.sglang._plugin.hooks import register_hooks

    register_hooks()


def load_weights(model: Any, parts: list[bytes]) -> list[dict[str, Any]]:
    """The custom loader that marks an engine as qrefit's: one rank's replies to the coordinator's steps."""
    from qrefit.engines.sglang._plugin.worker import worker_of

    return worker_of(model).handle_all(parts)
