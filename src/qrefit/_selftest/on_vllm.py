"""The self-test's `Engine` for vLLM."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from qrefit._errors import QrefitError
from qrefit._recipe import Recipe
from qrefit._selftest.engine import Launch
from qrefit.engines._vllm import require_vllm
from qrefit.engines._vllm.launch import launch_args
from qrefit.engines._vllm.settings import DIALECT, Settings

_BACKENDS = ("linear_backend", "moe_backend")


class OnVllm:
    """It runs a `vllm.LLM`."""

    name, title, ranks_flag = "vllm", "vLLM", "tensor_parallel_size"

    def __init__(self) -> None:
        self.version = require_vllm()

    def is_on_cpu(self, flags: Mapping[str, Any]) -> bool:
        from vllm.platforms import current_platform

        cpu = bool(current_platform.is_cpu())
        if not cpu and not torch.cuda.is_available():
            raise QrefitError("No GPU is visible here, and this vLLM needs one. Run the self-test on a host that has.")
        return cpu

    def small(self, *, cpu: bool) -> dict[str, Any]:
        """On a GPU, decoding replays a CUDA graph."""
        flags = {"skip_tokenizer_init": True, "max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 256}
        memory = {"kv_cache_memory_bytes": (16 if cpu else 256) << 20, "gpu_memory_utilization": 0.05}
        graphs = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
        return {**flags, **memory, **({"enforce_eager": True} if cpu else graphs)}

    def launch(self, folder: Path, recipe: Recipe, flags: Mapping[str, Any]) -> Launch:
        arguments = launch_args(folder, recipe, **flags)
        recipe = Settings.from_json(arguments["model_loader_extra_config"]).recipe
        return Launch(arguments, recipe, DIALECT, {name: arguments.get(name, "auto") for name in _BACKENDS})

    def environment(self, order: Path) -> dict[str, str]:
        return {"VLLM_NO_USAGE_STATS": "1"}

    @contextmanager
    def running(self, arguments: Mapping[str, Any]) -> Iterator[Any]:
        """vLLM ends its processes as the worker exits."""
        import vllm

        yield vllm.LLM(**arguments)

    def decode(self, running: Any, prompt: list[int], steps: int) -> list[list[Any]]:
        import vllm

        greedy = vllm.SamplingParams(temperature=0, max_tokens=steps, logprobs=0, ignore_eos=True, detokenize=False)
        output = running.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)[0].outputs[0]
        return [[step[token].logprob, token] for token, step in zip(output.token_ids, output.logprobs, strict=True)]
