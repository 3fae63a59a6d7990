"""The private names that slime and miles have in common. Nothing here imports either until a job starts."""

import importlib
import os
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from qrefit._errors import QrefitError, RecipeError

Pairs = Iterable[tuple[str, torch.Tensor]]
Shards = Mapping[str, torch.Tensor]  # A rank's parameters, by Megatron's names.

ACTOR = "backends.megatron_utils.actor"
SGLANG_CONFIG = "backends.sglang_utils.sglang_config"
_PASSES = ("forward_only", "train")
_OTHER_MODELS = ("ref_", "teacher_")
_OWN_QAT = "OPEN_TRAINING_INT4_FAKE_QAT_FLAG"


@dataclass(frozen=True)
class Refusal:
    """A flag under which qrefit could not do its work."""

    flag: str
    why: str  # The cause, and the remedy.
    harmless: tuple[Any, ...] = ()  # The values that leave it off. So does any that is false.
    only_with_qat: bool = False


_REFUSALS = (
    Refusal(
        "--debug-train-only",
        "It starts no engine, and nor does --load-debug-rollout-data. Run that job without qrefit.",
    ),
    Refusal(
        "--check-weight-update-equal",
        "It overwrites tensors that no update restores. Leave it out; `qrefit verify` compares an engine with a "
        "checkpoint.",
    ),
)


class Framework(ABC):
    """slime or miles, as the launcher and the updater see it."""

    name: ClassVar[str]  # Of its package.
    commit: ClassVar[str]  # The one that the tests have passed on.
    refusals: ClassVar[Sequence[Refusal]]

    @property
    def hook(self) -> str:
        """qrefit's --custom-megatron-init-path."""
        return f"qrefit.integrations.{self.name}._init"

    def find(self, module: str, name: str) -> Any:
        """One of the framework's own names."""
        path = f"{self.name}.{module}"
        try:
            return getattr(importlib.import_module(path), name)
        except ModuleNotFoundError as error:
            if error.name == self.name:
                raise QrefitError(f"{self.name} cannot be imported. Install it, or put it on PYTHONPATH.") from None
            if not f"{path}.".startswith(f"{error.name}."):
                raise
        except AttributeError as error:
            if error.name != name:
                raise
        raise QrefitError(f"This {self.name} has no {path}.{name}, which qrefit needs. Use its commit {self.commit}.")

    def has(self, module: str, name: str) -> bool:
        try:
            self.find(module, name)
        except QrefitError:
            return False
        return True

    def replace(self, module: str, name: str, value: Any) -> None:
        """Ray's actor classes keep their own copies of methods, so only a module's names are ever replaced."""
        self.find(module, name)
        setattr(importlib.import_module(f"{self.name}.{module}"), name, value)

    # In the driver.

    def after_parsing(self, revise: Callable[[Namespace], None]) -> None:
        """`revise` gets the job's arguments, once the framework has parsed and checked them."""
        parse = self.find("utils.arguments", "parse_args")

        def parse_args(*args: Any, **kwargs: Any) -> Namespace:
            parsed = parse(*args, **kwargs)
            revise(parsed)
            return parsed

        self.replace("utils.arguments", "parse_args", parse_args)

    def refuse_unsupported(self, args: Namespace, *, qat: bool) -> None:
        for each in (*_REFUSALS, *self.refusals):
            value = getattr(args, each.flag[2:].replace("-", "_"), None)
            if value and value not in each.harmless and (qat or not each.only_with_qat):
                given = f"{each.flag} {value}" if type(value) in (str, int) else each.flag
                raise RecipeError(f"qrefit cannot run {'QAT ' if each.only_with_qat else ''}with {given}. {each.why}")
        if args.rollout_num_gpus == 0:
            raise RecipeError("qrefit cannot run with --rollout-num-gpus 0. It has no engine to refit; give it GPUs.")
        if qat and str((os.environ | args.train_env_vars).get(_OWN_QAT)) == "1":
            raise RecipeError(f"With {_OWN_QAT}=1, Megatron would round the weights that QAT has rounded. Unset it.")

    def updaters(self) -> Sequence[str]:
        """The classes from which the actor may build its updater, by their names in its module."""
        return "UpdateWeightFromTensor", "UpdateWeightFromDistributed"

    def require_seams(self) -> None:
        """Finds in the driver what would otherwise be missed only after the engines have started."""
        for name in (*self.updaters(), *_PASSES):
            self.find(ACTOR, name)

    def engine_groups(self, args: Namespace) -> Iterator[tuple[str, int, dict[str, Any]]]:
        """For each group of like engines: their role, the GPUs of each, and what overrides the --sglang-* flags."""
        if args.sglang_config is None:
            for role in ("prefill", "decode") if args.prefill_num_servers else ("regular",):
                yield role, args.rollout_num_gpus_per_engine, {}
            return
        models = self.configured_models(args)
        for model in models:
            if len(models) > 1 or not model.update_weights:
                raise RecipeError(
                    "qrefit cannot run with an --sglang-config that has several models, or one that is not updated: "
                    "all would get the policy's recipe. Serve the others outside the job."
                )
            for group in model.server_groups:
                if group.worker_type != "placeholder":
                    overrides = {key.replace("-", "_"): value for key, value in group.overrides.items()}
                    yield group.worker_type, group.num_gpus_per_engine, overrides

    def configured_models(self, args: Namespace) -> Sequence[Any]:
        """Those in --sglang-config, with their defaults filled in."""
        models = self.find(SGLANG_CONFIG, "SglangConfig").from_yaml(args.sglang_config).models
        for model in models:
            model.resolve(args)
        return models

    @abstractmethod
    def in_flight(self, args: Namespace) -> str:
        """What the framework's own update does with running requests, in the words of `connect`."""

    # In a trainer's rank.

    def replace_updaters(self, make: Callable[..., Any]) -> None:
        for name in self.updaters():
            self.replace(ACTOR, name, make)

    def converter(self, args: Namespace, model: Sequence[Any], model_name: str) -> Callable[[Shards], Pairs]:
        """The framework's own gathering and renaming, without its quantizers. Each pair may be a collective call."""
        iterators = self.find("backends.megatron_utils.update_weight.hf_weight_iterator_base", "HfWeightIteratorBase")
        iterator = iterators.create(args=args, model=model, model_name=model_name, quantization_config=None)
        return lambda shards: (pair for chunk in iterator.get_hf_weight_chunks(shards) for pair in chunk)

    def shards(self, args: Namespace, model: Sequence[Any], copies: Shards) -> Shards:
        """The policy's weights. `copies` are those on the host, which stay readable while the model is offloaded."""
        return copies

    def host_group(self) -> Any:
        """The Gloo group of all ranks. slime makes it anew each time that the trainer wakes."""
        return self.find("utils.distributed_utils", "get_gloo_group")()

    def surround_passes(self, around: Callable[[bool], AbstractContextManager[None]]) -> None:
        """Runs each pass over a batch within `around(is_policy)`. Reference and teacher borrow the policy's modules."""

        def surrounded(run: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                with around(kwargs.get("store_prefix") not in _OTHER_MODELS):
                    return run(*args, **kwargs)

            return call

        for name in _PASSES:
            self.replace(ACTOR, name, surrounded(self.find(ACTOR, name)))

    @abstractmethod
    def url(self, engine: Any) -> str:
        """From what the actor holds for an engine, which is mostly the handle of a Ray actor."""
