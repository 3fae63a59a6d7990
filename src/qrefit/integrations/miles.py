"""Quantized rollouts and matching QAT in an unmodified miles: `python -m qrefit.integrations.miles --help`.

The private names that only miles has are here. The rest is in `_slimelike`.
"""

import importlib
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from qrefit._errors import RecipeError
from qrefit.integrations._slimelike import command, updater
from qrefit.integrations._slimelike.framework import Framework, Refusal, Shards

__all__ = ["main"]

_IN_FLIGHT = {"abort": "abort", "retract": "continue"}
_LORA = "The adapter reaches the engines by routes that qrefit refuses. Train all weights."
_WIDE = "Only miles's own quantizers read it. List those layers in the recipe's `ignore`."


class _Miles(Framework):
    name = "miles"
    commit = "31f1ca9"
    refusals = (
        Refusal("--train-backend", "Only the Megatron actor has the hook. Use megatron.", ("megatron",)),
        Refusal("--update-weight-transfer-mode", "qrefit has its own transports. Leave it out.", ("broadcast",)),
        Refusal("--pause-generation-mode", "A refit keeps no KV cache. Use retract or abort.", tuple(_IN_FLIGHT)),
        Refusal("--multi-lora-n-adapters", _LORA),
        Refusal("--lora-rank", _LORA),
        Refusal("--lora-adapter-path", _LORA),
        Refusal("--eval-num-gpus", "Those engines load each version from disk. Evaluate on the rollout's engines."),
        Refusal("--indep-dp", "Each replica of the trainer would count versions and scales by itself. Leave it out."),
        Refusal("--true-on-policy-mode", "It needs the trainer's own kernels in the engines. Leave it out."),
        Refusal("--extra-high-precision-layers-hf", _WIDE),
        Refusal("--extra-high-precision-layers-megatron", _WIDE),
    )

    def refuse_unsupported(self, args: Namespace, *, qat: bool) -> None:
        super().refuse_unsupported(args, qat=qat)
        if args.offload_train and not _keeps_copies(args):
            raise RecipeError(
                "qrefit cannot run with --offload-train, which a critic implies, in this job: miles would keep no copy "
                "of the weights to read while the trainer sleeps. Add --no-offload-train, or --use-kl-loss, whose "
                "reference model makes it keep one."
            )

    def in_flight(self, args: Namespace) -> str:
        return _IN_FLIGHT[args.pause_generation_mode]

    def shards(self, args: Namespace, model: Sequence[Any], copies: Shards) -> Shards:
        """miles keeps no copies if the trainer has its GPUs, and its modules, to itself."""
        live = self.find("backends.megatron_utils.update_weight.common", "named_params_and_buffers")
        return copies or dict(live(args, model, convert_to_global_name=args.megatron_to_hf_mode == "raw"))

    def url(self, engine: Any) -> str:
        return importlib.import_module("ray").get(engine.get_topology_info.remote())["url"]


def _keeps_copies(args: Namespace) -> bool:
    """The actor's `_enable_weight_backup`, from the arguments alone."""
    has_reference = args.kl_coef != 0 or args.use_kl_loss
    has_teacher = args.use_opd and args.opd_type == "megatron"
    return bool(args.colocate or args.keep_old_actor or has_reference or has_teacher)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a miles script with qrefit. `argv` is qrefit's flags, the script, and its own; by default, the command's."""
    command.run(_Miles(), argv)


def _init(args: Namespace) -> None:
    """The job's --custom-megatron-init-path."""
    updater.install(_Miles(), args)


if __name__ == "__main__":
    main()
