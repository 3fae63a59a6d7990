"""vLLM's own parser and HTTP server."""

import argparse
from collections.abc import Sequence
from typing import Any

import uvloop
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser, run_server, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from qrefit._errors import RecipeError
from qrefit._recipe import Recipe
from qrefit.engines._vllm import NAME
from qrefit.engines._vllm.launch import engine_args
from qrefit.engines._vllm.unsupported import refuse_environment

try:
    from vllm.entrypoints.common.startup import cli_env_setup
except ModuleNotFoundError:  # Its place in 0.24.
    from vllm.entrypoints.serve.utils.api_utils import cli_env_setup


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="qrefit selftest --engine vllm"))
    for action in parser._actions:
        action.default = argparse.SUPPRESS
    return vars(parser.parse_args(list(flags)))


def serve(model: str, recipe: Recipe | None, flags: Sequence[str]) -> None:
    """Runs vLLM's HTTP server in this process, until it is told to stop."""
    refuse_environment(vllm.envs)
    if vllm.envs.VLLM_PLUGINS is not None and NAME not in vllm.envs.VLLM_PLUGINS:
        raise RecipeError(f"VLLM_PLUGINS leaves out qrefit's plugin. Add {NAME} to it.")
    cli_env_setup()
    parser = make_arg_parser(FlexibleArgumentParser(prog="qrefit serve --engine vllm"))
    args = parser.parse_args(["--host", "127.0.0.1", *flags])
    if args.model_tag or args.model != parser.get_default("model"):
        raise RecipeError(f"The flags name another model than {model}. Give one model, before them.")
    middleware = [*args.middleware, "qrefit.engines.vllm.Middleware"]
    vars(args).update(engine_args(model, recipe, vars(args)), middleware=middleware)
    if hasattr(vllm.logger, "configure_logging_from_args"):  # Otherwise vLLM has set it up as it was imported.
        vllm.logger.configure_logging_from_args(args)
    validate_parsed_serve_args(args)
    uvloop.run(run_server(args))
