"""TRL's GRPO trainers, with rollouts from a quantized engine and the QAT that matches it.

`_settings` reads TRL's configuration, and refuses what cannot be honoured. `_policy` keeps the engine at the trainer's
weights. `_server` and `_embedded` sample from it. All that depends on TRL's private names is in `_internals`.
"""

from qrefit.integrations.trl._release import require_trl as _require_trl

_require_trl()

from qrefit.integrations.trl._internals import AsyncGRPOTrainer, GRPOTrainer  # noqa: E402

__all__ = ["AsyncGRPOTrainer", "GRPOTrainer"]
