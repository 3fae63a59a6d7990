"""What the two fronts ask of vLLM's engines. These calls go past the hooks, which are for the user's."""

import asyncio
import time
import uuid
import weakref
from typing import Any

import vllm
from vllm import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from qrefit._errors import SyncError
from qrefit._transaction.scores import Position, Scores
from qrefit._transport.wire import Message
from qrefit.engines._vllm import scoring

_PAUSE_MODES = {"drain": "wait", "abort": "abort", "continue": "keep"}
_pause, _resume = AsyncLLM.pause_generation, AsyncLLM.resume_generation  # As they are before the hooks.
_STALE_CACHE = "vLLM refused to drop its prefix cache, since requests still hold parts of it."


class _Base:
    """It does not keep its engine alive, so that dropping an engine still ends its processes."""

    def __init__(self, engine: Any) -> None:
        self._reference = weakref.ref(engine)
        # Where replies name no version, vLLM's `start_weight_update` also takes the whole model apart.
        self._has_versions = hasattr(engine, "get_weight_version")
        self._announced: int | None = None
        self._holds = False  # Whether it has stopped the scheduler.
        self._updating = False

    @property
    def _engine(self) -> Any:
        return self._reference()

    def _requests(self) -> dict[str, Any]:
        return dict(self._engine.output_processor.request_states)

    def _sampling(self, steps: int) -> Any:
        return SamplingParams(**scoring.sampling(self._engine.model_config.logprobs_mode, steps))

    def describe(self) -> Message:
        return {"engine": f"vllm {vllm.__version__}"}


class AsyncClient(_Base):
    """For an `AsyncLLM`. The hooks keep `is_stopped`: whether the user's pause or sleep has stopped the scheduler."""

    is_stopped = False

    async def ask(self, text: str) -> list[str]:
        """With data parallelism, vLLM's own `collective_rpc` returns only the first replica's replies."""
        core, call = self._engine.engine_core, ("collective_rpc", "qrefit_step", None, (text,), None)
        replicas = await asyncio.gather(*(core._call_utility_async(*call, engine=each) for each in core.core_engines))
        return [reply for replies in replicas for reply in replies]

    def is_busy(self) -> bool:
        if not self.is_stopped:
            return bool(self._engine.output_processor.has_unfinished_requests())
        # One that has no token yet starts anew, under the new weights.
        if not all(request.is_prefilling for request in self._requests().values()):
            raise SyncError(
                "Requests are held by a pause or a sleep, so they cannot drain. "
                "Resume them first, or connect with in_flight='continue' or 'abort'."
            )
        return False

    async def is_paused(self) -> bool:
        return bool(await self._engine.is_paused())

    async def abort_all(self) -> None:
        await self._engine.abort(list(self._requests()), internal=True)

    async def announce(self, version: int | None) -> None:
        """Sets the version that replies name."""
        if self._has_versions and version not in (None, self._announced):
            await self._engine.update_weight_version(str(version))
            self._announced = version

    async def pause(self, in_flight: str) -> None:
        engine = self._engine
        if await self.is_paused():
            if in_flight == "abort":
                await self.abort_all()
            if not await engine.reset_prefix_cache(reset_running_requests=True):
                raise SyncError(_STALE_CACHE)
            await engine.reset_encoder_cache()
        else:
            self._holds = True
            await _pause(engine, mode=_PAUSE_MODES[in_flight], clear_cache=True)
        if self._has_versions:
            await engine.start_weight_update()
            self._updating = True

    async def resume(self, version: int | None) -> None:
        if version is None:
            await self.abort_all()
        if self._updating:
            self._updating = False
            await self._engine.finish_weight_update()
        await self.announce(version)
        if self._holds:
            await _resume(self._engine)
            self._holds = False

    async def score(self, prompts: list[list[int]], steps: int) -> Scores:
        async def request(prompt: list[int]) -> list[Position]:
            outputs = self._engine.generate({"prompt_token_ids": list(prompt)}, self._sampling(steps), uuid.uuid4().hex)
            return scoring.positions([output async for output in outputs][-1], steps)

        return await asyncio.gather(*map(request, prompts))


class SyncClient(_Base):
    """For the `LLMEngine` of a `vllm.LLM`."""

    def ask(self, text: str) -> list[str]:
        return list(self._engine.collective_rpc("qrefit_step", args=(text,)))

    def is_busy(self) -> bool:
        return bool(self._engine.has_unfinished_requests())

    def abort_all(self) -> None:
        self._engine.abort_request(list(self._requests()), internal=True)

    def announce(self, version: int | None) -> None:
        """Sets the version that replies name."""
        if self._has_versions and version not in (None, self._announced):
            self._engine.set_weight_version(str(version))
            self._announced = version

    def pause(self) -> None:
        engine = self._engine
        if not engine.is_sleeping():
            self._holds = True
            engine.engine_core.sleep(0)  # This level stops the scheduler, waits for the GPU, and releases nothing.
        if not engine.reset_prefix_cache():
            raise SyncError(_STALE_CACHE)
        engine.reset_encoder_cache()
        if self._has_versions:
            engine.collective_rpc("start_weight_update")
            self._updating = True

    def resume(self, version: int | None) -> None:
        if self._updating:
            self._updating = False
            self._engine.collective_rpc("finish_weight_update")
        self.announce(version)
        if self._holds:
            self._engine.engine_core.wake_up(["scheduling"])
            self._holds = False

    def score(self, prompts: list[list[int]], steps: int, seconds: float) -> Scores:
        engine, deadline = self._engine, time.monotonic() + seconds
        outputs: dict[str, Any] = {}
        if engine.is_sleeping():
            raise SyncError("The engine sleeps. Wake all of it first.")
        names = [uuid.uuid4().hex for _ in prompts]
        try:
            for name, prompt in zip(names, prompts, strict=True):
                engine.add_request(name, {"prompt_token_ids": list(prompt)}, self._sampling(steps))
            while engine.has_unfinished_requests():
                if time.monotonic() > deadline:
                    raise TimeoutError
                outputs |= {output.request_id: output for output in engine.step()}
        finally:
            self.abort_all()
        return [scoring.positions(outputs[name], steps) for name in names]
