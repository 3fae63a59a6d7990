"""What every vLLM process does as it loads its plugins. The rest is imported only by an engine that is qrefit's."""

import functools
from typing import Any

from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from qrefit.engines._vllm import NAME, naming_what_is_missing, warn_if_untested


class _LazyLoader(BaseModelLoader):
    """vLLM's registry takes a class, and no name of one."""

    def __new__(cls, load_config: Any) -> Any:
        with naming_what_is_missing():
            from qrefit.engines._vllm.internals.loader import Loader

        return Loader(load_config)


@functools.cache
def install() -> None:
    register_model_loader(NAME)(_LazyLoader)
    WeightTransferEngineFactory.register_engine(NAME, f"{__package__}.worker", "Transfer")
    stock = EngineArgs.create_engine_config

    @functools.wraps(stock)
    def create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        """Every way to start an engine leads through this, in the process that will take its requests."""
        if arguments.load_format == NAME:
            warn_if_untested()
            with naming_what_is_missing():
                from qrefit.engines._vllm.internals import hooks

                hooks.prepare(arguments.model_loader_extra_config)
        return stock(arguments, *args, **kwargs)

    EngineArgs.create_engine_config = create_engine_config
