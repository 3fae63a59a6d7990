"""vLLM's own parser and HTTP server."""

from collections.abc import Sequence

import uvloop
import vllm
from vllm.entrypoints.cli.serve import make_arg_parser, run_server, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from qrefit._errors import RecipeError
from qrefit._recipe import Recipe
from qrefit.engines._vllm import NAME
from qrefit.engines._vllm.launch import engine_args
from qrefit.engines._vllm.unsupported import refuse_environment


def serve(model: str, recipe: Recipe | None, flags: Sequence[str]) -> None:
    """Runs vLLM's HTTP server in this process, until it is told to stop."""
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args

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
    configure_logging_from_args(args)
    validate_parsed_serve_args(args)
    uvloop.run(run_server(args))
