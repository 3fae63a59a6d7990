"""Turns the framework's --sglang-* flags into those of engines that qrefit can refit."""

import os
from argparse import Namespace
from typing import Any

import torch

from qrefit._errors import RecipeError
from qrefit._recipe import Recipe
from qrefit.engines.sglang import launch_args
from qrefit.engines.sglang._settings import LOADER
from qrefit.integrations._slimelike.framework import Framework

_PREFIX = "sglang_"
# `launch_args` follows a symbolic link to the checkpoint, but the frameworks take that path from --hf-checkpoint.
_NOT_FLAGS = ("model_path", "served_model_name")


def launch_for_qrefit(
    framework: Framework, args: Namespace, recipe: Recipe | None, capability: tuple[int, int] | None
) -> None:
    """Changes `args`. Every engine is launched from them, also one that later replaces a dead one."""
    flags = {name.removeprefix(_PREFIX): value for name, value in vars(args).items() if name.startswith(_PREFIX)}
    if flags.get("weight_version") == "default":  # SGLang's own, where qrefit counts from 0.
        del flags["weight_version"]
    if args.fp16:
        flags["dtype"] = "float16"
    on_cpu = flags.get("device") == "cpu" or os.environ.get("SGLANG_USE_CPU_ENGINE") == "1"
    if capability is None and not on_cpu and not torch.cuda.is_available():
        raise RecipeError(
            "The driver sees no GPU, so it cannot tell which kernels the engines have. "
            "Give their compute capability, such as --capability 9.0 for an H100."
        )

    wanted = []
    for role, gpus, overrides in framework.engine_groups(args):
        stages = overrides.get("pp_size") or flags.get("pp_size") or 1
        given = flags | {"model_path": args.hf_checkpoint, "tp_size": gpus // stages} | _of_role(role) | overrides
        changes = _changes(given, recipe, capability)
        if fixed := sorted(changes.keys() & overrides.keys()):
            raise RecipeError(
                f"qrefit must change {fixed[0]}, which --sglang-config overrides for its {role} engines. "
                "Give it as an --sglang-* flag instead."
            )
        wanted.append(changes)
    for changes in wanted:
        if differing := [name for name in changes | wanted[0] if changes.get(name) != wanted[0].get(name)]:
            raise RecipeError(
                f"The groups in --sglang-config would need different values of {differing[0]}. Give them the same "
                "back ends, and put the layers that only some can quantize in the recipe's `ignore`."
            )
        vars(args).update({_PREFIX + name: value for name, value in changes.items()})


def _of_role(role: str) -> dict[str, Any]:
    if role == "encoder":
        return {"encoder_only": True}
    return {} if role == "regular" else {"disaggregation_mode": role}


def _changes(given: dict[str, Any], recipe: Recipe | None, capability: tuple[int, int] | None) -> dict[str, Any]:
    """What `launch_args` sets otherwise than `given`. None takes an argument back."""
    launched = launch_args(given["model_path"], recipe, capability=capability, **given)
    if LOADER not in (launched.get("custom_weight_loader") or ()):
        raise RecipeError(
            "qrefit cannot refit an engine in this checkpoint's quantization. "
            "Give a recipe, and as --hf-checkpoint the model in BF16 or in that recipe's formats."
        )
    names = (name for name in given | launched if name not in _NOT_FLAGS)
    return {name: launched.get(name) for name in names if launched.get(name) != given.get(name)}
