"""Quantized rollouts and matching QAT in an unmodified miles: `python -m qrefit.integrations.miles --help`.

The private names that only miles has are here. The rest is in `_slimelike`.

A later miles has one `WeightUpdater`, which gathers the weights and hands them to a `WeightTransferProtocol`.
There qrefit is that protocol. In an earlier one it replaces the updater, as in slime.
"""

import importlib
import inspect
import itertools
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from qrefit._errors import QrefitError, RecipeError
from qrefit.integrations._slimelike import command, updater
from qrefit.integrations._slimelike.framework import ACTOR, SGLANG_CONFIG, Framework, Pairs, Refusal, Shards
from qrefit.integrations._slimelike.job import Job
from qrefit.integrations._slimelike.refitter import Refitter

__all__ = ["main"]

_UPDATE = "backends.training_utils.weight_update"
_BASE = f"{_UPDATE}.protocol", "WeightTransferProtocol"
_PLACEMENT = f"{_UPDATE}.hf_weight_iterator", "WeightUpdatePlacement"
_FACTORY = f"{_UPDATE}.updater", "get_weight_transfer_protocol"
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
        Refusal("--cluster-backend", "Its workers parse the arguments again, without qrefit. Use ray.", ("ray",)),
        Refusal(
            "--deploy-component", "Engines and trainer must get their settings from one launch. Use all.", ("all",)
        ),
    )

    def has_protocol(self) -> bool:
        return self.has(ACTOR, "WeightUpdater")

    def updaters(self) -> Sequence[str]:
        return ("WeightUpdater",) if self.has_protocol() else super().updaters()

    def require_seams(self) -> None:
        super().require_seams()
        if self.has_protocol():
            for seam in (_BASE, _PLACEMENT, _FACTORY):
                self.find(*seam)

    def refuse_unsupported(self, args: Namespace, *, qat: bool) -> None:
        if hasattr(args, "sglang"):
            raise QrefitError(
                "This miles freezes its engines' arguments in `args.sglang` as it parses them, so qrefit cannot add "
                f"its own. Use an earlier commit, such as {self.commit}."
            )
        super().refuse_unsupported(args, qat=qat)
        if args.offload_train and not self.has_protocol() and not _keeps_copies(args):
            raise RecipeError(
                "qrefit cannot run with --offload-train, which a critic implies, in this job: miles would keep no copy "
                "of the weights to read while the trainer sleeps. Add --no-offload-train, or --use-kl-loss, whose "
                "reference model makes it keep one."
            )

    def configured_models(self, args: Namespace) -> Sequence[Any]:
        if self.has(SGLANG_CONFIG, "resolve_sglang_config"):
            return self.find(SGLANG_CONFIG, "resolve_sglang_config")(args).models
        return super().configured_models(args)

    def in_flight(self, args: Namespace) -> str:
        return _IN_FLIGHT[args.pause_generation_mode]

    def shards(self, args: Namespace, model: Sequence[Any], copies: Shards) -> Shards:
        """miles keeps no copies if the trainer has its GPUs, and its modules, to itself."""
        live = self.find("backends.megatron_utils.update_weight.common", "named_params_and_buffers")
        return copies or dict(live(args, model, convert_to_global_name=args.megatron_to_hf_mode == "raw"))

    def url(self, engine: Any) -> str:
        if hasattr(engine, "server_url"):  # An `SGLangApiClient`.
            return engine.server_url
        return importlib.import_module("ray").get(engine.get_topology_info.remote())["url"]


def _keeps_copies(args: Namespace) -> bool:
    """The actor's `_enable_weight_backup`, from the arguments alone."""
    has_reference = args.kl_coef != 0 or args.use_kl_loss
    has_teacher = args.use_opd and args.opd_type == "megatron"
    return bool(args.colocate or args.keep_old_actor or has_reference or has_teacher)


def _install_protocol(miles: _Miles) -> None:
    """miles has no flag that names a protocol, and would not show one the model, which QAT needs."""
    stock, base = miles.find(ACTOR, "WeightUpdater"), miles.find(*_BASE)

    class QrefitProtocol(base):  # type: ignore[misc, valid-type]
        """Does the whole update in `begin_sync`, where a link can pull the weights, and has miles skip its own."""

        required_placement = miles.find(*_PLACEMENT)(gather_pp=True)  # A leader sends every pipeline stage.
        use_weight_update_session = False  # A link pauses and resumes the engines itself.
        updater: Any

        def __init__(self, args: Namespace, model: Sequence[Any]) -> None:
            super().__init__(args)
            self._refitter = Refitter(miles, args, model)

        def connect(self, *args: Any, **kwargs: Any) -> None:
            # The parameters, and their order, differ from commit to commit.
            given = inspect.signature(base.connect).bind(self, *args, **kwargs).arguments
            self._refitter.connect(given["rollout_engines"], given["engine_gpu_offsets"])
            self.rollout_engines, self.is_sender = given["rollout_engines"], self._refitter.is_leader
            self._connection_stale = False  # Some commits have `is_fresh`, which reads this.

        def begin_sync(self, weight_version: int, iter_buckets: Callable[..., Iterable[Pairs]]) -> bool:
            buckets = iter_buckets(materialize=self.is_sender)
            self._refitter.update(itertools.chain.from_iterable(buckets), weight_version)
            self.updater.weight_version = weight_version  # miles does not count an update that it has skipped.
            return False

        def send_bucket(self, *args: Any) -> None:
            raise QrefitError(
                f"This miles sends weights after `begin_sync` has declined. Use its commit {miles.commit}."
            )

        def pop_metrics(self) -> dict[str, float]:
            return self._refitter.pop_metrics()

    def make_updater(args: Namespace, model: Sequence[Any], **options: Any) -> Any:
        protocol = QrefitProtocol(args, model)
        miles.replace(*_FACTORY, lambda args: protocol)
        # With the checkpoint's configuration, miles would quantize the weights before qrefit does.
        protocol.updater = stock(args, model, **options | {"quantization_config": None})
        return protocol.updater

    miles.replace_updaters(make_updater)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a miles script with qrefit. `argv` is qrefit's flags, the script, and its own; by default, the command's."""
    command.run(_Miles(), argv)


def _init(args: Namespace) -> None:
    """The job's --custom-megatron-init-path."""
    Job.read(args).call_own_init(args)
    miles = _Miles()
    if miles.has_protocol():
        _install_protocol(miles)
    else:
        updater.install(miles)


if __name__ == "__main__":
    main()
