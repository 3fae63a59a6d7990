"""SGLang's command line, read by its own parser."""

import argparse
import importlib
import inspect
from collections.abc import Sequence
from typing import Any, NoReturn

from qrefit._errors import QrefitError, RecipeError
from qrefit.engines.sglang._target import VERSIONS, installed_version

# 0.5.12's parser stores these under longer names than its ServerArgs has.
_KEYWORDS = {
    "tensor_parallel_size": "tp_size",
    "pipeline_parallel_size": "pp_size",
    "data_parallel_size": "dp_size",
    "expert_parallel_size": "ep_size",
    "attention_context_parallel_size": "attn_cp_size",
    "moe_data_parallel_size": "moe_dp_size",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RecipeError(f"SGLang's parser says: {message}. `python -m sglang.launch_server --help` lists its flags.")


def require_sglang() -> str:
    """The installed version."""
    if version := installed_version():
        return version
    raise QrefitError(f"SGLang is not installed here. Install it with `pip install sglang=={VERSIONS[0]}`.")


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """The keywords of `sglang.Engine` that these flags set, and no defaults."""
    old = require_sglang().startswith("0.")
    if not flags:
        return {}
    from sglang.srt.server_args import ServerArgs

    parser = _Parser(prog="sglang")
    ServerArgs.add_cli_args(parser)
    if "--config" in flags:
        module = importlib.import_module(f"sglang.srt.{'' if old else 'utils.'}server_args_config_parser")
        try:
            flags = module.ConfigArgumentMerger(parser).merge_config_with_args(list(flags))
        except Exception as error:  # It passes on whatever the file system and the YAML parser raise.
            raise RecipeError(f"SGLang cannot read its --config file: {error}") from error
    for action in parser._actions:
        action.default, action.required = argparse.SUPPRESS, False
    given = {_KEYWORDS.get(name, name): value for name, value in vars(parser.parse_args(flags)).items()}
    known = inspect.signature(ServerArgs).parameters
    return {name: value for name, value in given.items() if name in known}
