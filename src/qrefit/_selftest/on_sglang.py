"""The self-test's `Engine` for SGLang."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from qrefit._dialects import SGLangDialect
from qrefit._errors import QrefitError, RecipeError
from qrefit._recipe import Recipe
from qrefit._selftest.engine import Launch
from qrefit._selftest.model import small_engine
from qrefit.engines.sglang._backends import FP4_GEMM, FP8_GEMM, MOE
from qrefit.engines.sglang._flags import require_sglang
from qrefit.engines.sglang._launch import launch_args
from qrefit.engines.sglang._settings import Settings


class OnSGLang:
    """It runs an `sglang.Engine`."""

    name, title, ranks_flag = "sglang", "SGLang", "tp_size"

    def __init__(self) -> None:
        self.version = require_sglang()

    def is_on_cpu(self, flags: Mapping[str, Any]) -> bool:
        cpu = flags.get("device") == "cpu"
        if not cpu and not torch.cuda.is_available():
            raise QrefitError("No GPU is visible here. To test SGLang's CPU engine, pass --device cpu.")
        return bool(cpu)

    def small(self, *, cpu: bool) -> dict[str, Any]:
        return small_engine(cpu=cpu, version=self.version)

    def launch(self, folder: Path, recipe: Recipe, flags: Mapping[str, Any]) -> Launch:
        arguments = launch_args(folder, recipe, **flags)
        settings = Settings.from_server_args(SimpleNamespace(**{"custom_weight_loader": None} | arguments))
        if settings is None:
            raise RecipeError("These flags ask for a quantization that is none of qrefit's formats. Leave them out.")
        backends = {name: arguments.get(name, "auto") for name in (FP8_GEMM, FP4_GEMM, MOE)}
        return Launch(arguments, settings.recipe, SGLangDialect(settings.mxfp8_as_fp8), backends)

    def environment(self, order: Path) -> dict[str, str]:
        """Ranks that meet in a file cannot race other engines for a port."""
        return {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{order.with_suffix('.store')}"}

    @contextmanager
    def running(self, arguments: Mapping[str, Any]) -> Iterator[Any]:
        import sglang

        engine = sglang.Engine(**arguments)
        try:
            yield engine
        finally:
            engine.shutdown()

    def decode(self, running: Any, prompt: list[int], steps: int) -> list[list[Any]]:
        sampling = {"temperature": 0, "max_new_tokens": steps, "ignore_eos": True}
        reply = running.generate(input_ids=prompt, sampling_params=sampling, return_logprob=True)
        return [step[:2] for step in reply["meta_info"]["output_token_logprobs"]]
