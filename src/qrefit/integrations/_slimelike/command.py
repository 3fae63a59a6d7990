"""The command that runs a training script with qrefit."""

import argparse
import ast
import dataclasses
import inspect
import os
import re
import runpy
import sys
from collections.abc import Sequence
from typing import Any

from qrefit._connect import connect
from qrefit._errors import QrefitError, RecipeError
from qrefit._link.options import Options
from qrefit._recipe import Recipe
from qrefit.integrations._slimelike.engines import launch_for_qrefit
from qrefit.integrations._slimelike.framework import Framework
from qrefit.integrations._slimelike.job import Job

_LINK = ("bucket_bytes", "drain_seconds", "in_flight", "lease_seconds", "on_failure", "rollback_on", "transport")


def run(framework: Framework, argv: Sequence[str] | None) -> None:
    """Runs the script as Python would, with qrefit's settings added to the arguments that it parses."""
    options = _parser(framework).parse_args(argv)
    recipe, link, revised = _recipe(options), _link_options(options.link), []
    if not os.path.isfile(options.script):
        raise QrefitError(f"There is no file {options.script}. Give the training script after qrefit's own flags.")

    def revise(args: argparse.Namespace) -> None:
        framework.require_seams()
        framework.refuse_unsupported(args, qat=options.qat)
        if not args.rollout_external:
            launch_for_qrefit(framework, args, recipe, options.capability)
        Job(
            qat=options.qat,
            # A failed update ends the job, so a copy of the previous weights would never be used.
            link={"on_failure": "block", "in_flight": framework.in_flight(args), **link},
            recipe=recipe._to_dict() if recipe and args.rollout_external else None,
            split_roles=any(role != "regular" for role, _, _ in framework.engine_groups(args)),
            own_init=args.custom_megatron_init_path,
        ).write(args)
        args.custom_megatron_init_path = framework.hook
        revised.append(args)

    sys.argv = [options.script, *options.arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(options.script)))
    framework.after_parsing(revise)
    runpy.run_path(options.script, run_name="__main__")
    if not revised:
        raise QrefitError(f"{options.script} ran without qrefit, since it never called {framework.name}'s parse_args.")


def _parser(framework: Framework) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m qrefit.integrations.{framework.name}",
        description=f"Runs a {framework.name} script with quantized rollouts, which qrefit refits.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--recipe", metavar="FILE", help="a recipe; --linear and --moe override it")
    add("--linear", metavar="FORMAT", help="the format of all projections but routed experts")
    add("--moe", metavar="FORMAT", help="the format of routed experts")
    add("--qat", action="store_true", help="train the policy with the engines' rounding")
    add("--capability", type=_capability, metavar="X.Y", help="of the engines' GPUs; by default, of the driver's")
    add("--link", action="append", default=[], metavar="KEY=VALUE", help=f"one of {', '.join(_LINK)}; repeatable")
    add("script", help="train.py, train_async.py, or your own")
    add("arguments", nargs=argparse.REMAINDER, help="the script's own")
    return parser


def _capability(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)\.(\d)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no compute capability. Write 9.0 for an H100, 10.0 for a B200.")
    return int(match[1]), int(match[2])


def _recipe(options: argparse.Namespace) -> Recipe | None:
    """None leaves the formats to the checkpoint, or to engines that are already running."""
    if misplaced := {"--recipe", "--linear", "--moe", "--qat", "--capability", "--link"} & {
        argument.partition("=")[0] for argument in options.arguments
    }:
        # Both frameworks would pass over it, or take it for an abbreviation of one of theirs.
        raise RecipeError(f"{min(misplaced)} is qrefit's flag. Put it before {options.script}.")
    formats = {name: value for name in ("linear", "moe") if (value := getattr(options, name)) is not None}
    if options.recipe is None:
        return Recipe(**formats) if formats else None
    return dataclasses.replace(Recipe.load(options.recipe), **formats)


def _link_options(settings: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        if key not in _LINK or not value:
            raise RecipeError(f"--link takes KEY=VALUE, not {setting[:80]!r}. The keys are {', '.join(_LINK)}.")
        try:
            given[key] = ast.literal_eval(value)
        except (SyntaxError, ValueError):  # A word, such as `drain`.
            given[key] = value
    defaults = inspect.signature(connect).parameters
    # A wrong value must not wait for the first update, which comes after the engines have started.
    Options(**{key: defaults[key].default for key in _LINK} | given, image_on=None, delta=False, api_key=None)
    return given
