"""Quantized rollouts and matching QAT in an unmodified slime: `python -m qrefit.integrations.slime --help`.

The private names that only slime has are here. The rest is in `_slimelike`.
"""

import importlib
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from qrefit._errors import RecipeError
from qrefit.integrations._slimelike import command, updater
from qrefit.integrations._slimelike.framework import Framework, Refusal
from qrefit.integrations._slimelike.job import Job

__all__ = ["main"]

_OWN_KERNELS = "It replaces the forward passes that QAT replaces. Leave out one of the two."


class _Slime(Framework):
    name = "slime"
    commit = "624b824"
    refusals = (
        Refusal("--release-train", "Its engines load each version from disk. Use --offload-train."),
        Refusal("--update-weight-mode", "Its engines patch their checkpoint and reload it. Leave it out.", ("full",)),
        Refusal("--update-weight-transport", "Its engines load each version from disk. Leave it out.", ("nccl",)),
        Refusal("--megatron-deepgemm-forward-layers", _OWN_KERNELS, only_with_qat=True),
        Refusal("--megatron-deepgemm-moe-forward-layers", _OWN_KERNELS, only_with_qat=True),
    )

    def refuse_unsupported(self, args: Namespace, *, qat: bool) -> None:
        """The actor's arguments are the job's, with what --megatron-config-path overrides for that role."""
        super().refuse_unsupported(args, qat=qat)
        if args.megatron_config_path is None:
            return
        hooked = Namespace(**vars(args) | {"custom_megatron_init_path": self.hook})
        actor = self.find("utils.arguments", "parse_megatron_role_args")(hooked, args.megatron_config_path, "actor")
        if actor.custom_megatron_init_path != self.hook:
            raise RecipeError(
                "--megatron-config-path overrides the actor's custom_megatron_init_path, so the actor would run "
                "without qrefit. Give that hook as --custom-megatron-init-path instead."
            )
        super().refuse_unsupported(actor, qat=qat)

    def in_flight(self, args: Namespace) -> str:
        return "abort"

    def url(self, engine: Any) -> str:
        return importlib.import_module("ray").get(engine.get_url.remote())


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a slime script with qrefit. `argv` is qrefit's flags, the script, and its own; by default, the command's."""
    command.run(_Slime(), argv)


def _init(args: Namespace) -> None:
    """The job's --custom-megatron-init-path."""
    Job.read(args).call_own_init(args)
    updater.install(_Slime())


if __name__ == "__main__":
    main()
