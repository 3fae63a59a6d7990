"""LoRA adapters that come through a link: the front end's names for them, and a rank's loading of them."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch

from qrefit._errors import SyncError
from qrefit._transaction.messages import LoraSwap
from qrefit._transaction.scores import Scores
from qrefit.engines.sglang._plugin import internals, scoring


class Names:
    """The coordinator's `LoraHost`. `run` runs a coroutine on SGLang's event loop."""

    def __init__(self, tokenizer: Any, run: Callable[[Coroutine[Any, Any, Any]], Any], *, pins_all: bool) -> None:
        self._tokenizer, self._run, self._pins_all = tokenizer, run, pins_all
        self._replaced: list[str] = []
        self._requests: dict[int, Any] = {}

    @contextmanager
    def serving(self, request: Any) -> Iterator[None]:
        """SGLang counts an adapter's users too, but most releases miscount a request for several samples."""
        self._requests[id(request)] = request
        try:
            yield
        finally:
            self._requests.pop(id(request), None)

    def is_pinned(self, name: str) -> bool:
        return self._pins_all or internals.is_lora_pinned(self._tokenizer, name)

    def redirect(self, name: str, lora_id: str) -> None:
        self._replaced += self._run(internals.redirect_lora(self._tokenizer, name, lora_id, self.is_pinned(name)))

    def take_unused(self) -> list[str]:
        unused: list[str] = self._run(self._unused())
        self._replaced = [each for each in self._replaced if each not in unused]
        return unused

    async def _unused(self) -> list[str]:
        used = set()
        for request in (*self._requests.values(), *internals.unfinished_requests(self._tokenizer)):
            if request.lora_path and not request.lora_id:
                return []  # It may have looked its adapter up, and not noted it yet.
            used |= set(request.lora_id) if isinstance(request.lora_id, list) else {request.lora_id}
        return [each for each in self._replaced if each not in used]

    def score(self, prompts: list[list[int]], steps: int, seconds: float, lora: str) -> Scores:
        scores: Scores = self._run(asyncio.wait_for(scoring.score(self._tokenizer, prompts, steps, lora), seconds))
        return scores


class Arrivals:
    """The parts of the one adapter that is on its way to a rank."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._upload = runner, ""
        self._tensors: dict[str, torch.Tensor] = {}

    def add(self, upload: str, data: torch.Tensor) -> None:
        if upload != self._upload:
            self._upload, self._tensors = upload, {}
        self._tensors |= safetensors.torch.load(data.cpu().numpy().tobytes())

    def load(self, step: LoraSwap) -> None:
        tensors, self._tensors = self._tensors if step.attempt == self._upload else {}, {}
        if len(tensors) != step.tensors:
            raise SyncError(f"Only {len(tensors)} of its {step.tensors} tensors arrived. Is another link sending one?")
        if reason := internals.load_lora(self._runner, step.name, step.attempt, step.pinned, tensors, step.config):
            raise SyncError(f"SGLang refuses it: {reason}")
        for names, modules in internals.lora_layers(self._runner, step.attempt):
            _require_served(names, modules)


def _require_served(names: Iterable[str], modules: Iterable[str]) -> None:
    """SGLang would pass over a tensor that none of the layer's modules reads, or end at the first request."""
    leaves = {module.rpartition(".")[2] for module in modules}
    for name in names:
        if ("experts" if ".experts." in name else name.partition(".lora_")[0].rpartition(".")[2]) not in leaves:
            raise SyncError(f"SGLang has no layer that would use {name}. Leave it out of the adapter's target_modules.")
