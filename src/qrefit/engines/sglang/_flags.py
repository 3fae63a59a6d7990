"""SGLang's command line, read by its own parser."""

import argparse
import importlib.util
import inspect
from collections.abc import Sequence
from typing import Any, NoReturn

from qrefit._errors import QrefitError, RecipeError
from qrefit.engines.sglang._target import TESTED, installed_version

# Some releases' parsers store these under longer names than ServerArgs has.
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
    raise QrefitError(f"SGLang is not installed here. Install it with `pip install sglang=={TESTED[0]}`.")


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """The keywords of `sglang.Engine` that these flags set, and no defaults."""
    require_sglang()
    if not flags:
        return {}
    from sglang.srt.server_args import ServerArgs

    parser = _Parser(prog="sglang")
    ServerArgs.add_cli_args(parser)
    if "--config" in flags:
        names = ("sglang.srt.utils.server_args_config_parser", "sglang.srt.server_args_config_parser")
        module = importlib.import_module(next(filter(importlib.util.find_spec, names)))
        try:
            flags = module.ConfigArgumentMerger(parser).merge_config_with_args(list(flags))
        except Exception as error:  # It passes on whatever the file system and the YAML parser raise.
            raise RecipeError(f"SGLang cannot read its --config file: {error}") from error
    for action in parser._actions:
        action.default, action.required = argparse.SUPPRESS, False
    given = {_KEYWORDS.get(name, name): value for name, value in vars(parser.parse_args(flags)).items()}
    known = inspect.signature(ServerArgs).parameters
    return {name: value for name, value in given.items() if name in known}
