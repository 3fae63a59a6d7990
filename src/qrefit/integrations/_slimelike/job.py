"""What a job asks of qrefit. It travels to every process among the framework's own arguments."""

import pkgutil
from argparse import Namespace
from dataclasses import asdict, dataclass, field
from typing import Any

from qrefit._errors import QrefitError


@dataclass(frozen=True)
class Job:
    """Plain values only: the frameworks log their arguments, and Megatron pickles them into its checkpoints."""

    qat: bool = False
    link: dict[str, Any] = field(default_factory=dict)  # Keywords for `connect`.
    recipe: dict[str, Any] | None = None  # For engines that the job did not launch to be compared with.
    split_roles: bool = False  # Prefill and decode are apart, and must commit together.
    own_init: str | None = None  # The job's own --custom-megatron-init-path.

    def write(self, args: Namespace) -> None:
        args.qrefit = asdict(self)

    def call_own_init(self, args: Namespace) -> None:
        """It comes before qrefit's replacements, so that it cannot undo them."""
        if self.own_init:
            pkgutil.resolve_name(":".join(self.own_init.rsplit(".", 1)))(args)

    @classmethod
    def read(cls, args: Namespace) -> "Job":
        try:
            return cls(**args.qrefit)
        except (AttributeError, TypeError):
            raise QrefitError(
                "This job's arguments lack qrefit's settings. Start it with `python -m qrefit.integrations.slime` or "
                "`.miles`, and install one version of qrefit on every node."
            ) from None
