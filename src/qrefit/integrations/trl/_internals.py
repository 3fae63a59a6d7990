"""The trainers, and with them all that depends on TRL's private names."""

import inspect
import math
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import numpy as np
import torch
import trl
from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback
from trl.trainer import async_grpo_trainer

from qrefit._errors import QrefitError
from qrefit._link import Link
from qrefit.engines._embedded import EmbeddedEngine
from qrefit.integrations.trl import _settings as settings
from qrefit.integrations.trl._policy import Policy, sampler_for, server_at
from qrefit.integrations.trl._sampling import Sampler, Sampling
from qrefit.integrations.trl._server import Server

_ATTEMPTS = 5


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's `GRPOTrainer`, with rollouts from a quantized engine. It takes TRL's arguments, and those below.

    1. It connects to the engine, and turns on QAT under the engine's recipe.
    2. Before each rollout that follows an optimizer step, and when training ends, it refits the engine. The version is
       the number of steps taken.
    3. The engine samples with TRL's settings, and its log-probabilities go into TRL's importance sampling.

    Args:
        engine: The URL of an SGLang server or router, the same in every process. Or each one's `EmbeddedEngine`.
        qat: Whether the trainer computes with the engine's quantized numbers.
        check: Whether to run `Link.check` after the first sync.
        link_options: Keywords for `qrefit.connect`. Its `api_key` is used for sampling too.

    Raises:
        RecipeError: A setting cannot be honoured. The message names it.
    """

    def __init__(
        self,
        *arguments: Any,
        engine: str | EmbeddedEngine,
        qat: bool = True,
        check: bool = True,
        link_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        options = dict(link_options or {})
        sampler = sampler_for(engine, options)
        given = _by_name(trl.GRPOTrainer, arguments, keywords)
        if given.get("args") is not None:
            settings.refuse(settings.grpo_problems(given["args"], given))
        super().__init__(*arguments, **keywords)
        settings.refuse([*settings.grpo_problems(self.args, given), *settings.parallelism_problems(self.accelerator)])
        self._policy = Policy(self.model, self.accelerator, engine, qat=qat, check=check, options=options)
        # TRL uses a rollout's log-probabilities only on its path for vLLM, so the engine takes vLLM's place there.
        self.use_vllm, self.vllm_mode = True, "server"
        sampling = settings.grpo_sampling(self.args, self.eos_token_ids)
        self.vllm_generation = _Generation(self._sync, self._policy, sampler, sampling)
        self._last_loaded_step = -1
        self._scored: torch.Tensor | None = None
        self.add_callback(_AroundTraining(self))

    @property
    def link(self) -> Link:
        """The link to the engine, for `verify`, `status` and `close`."""
        return self._policy.link

    def _sync(self) -> None:
        metrics = self._policy.sync(self.model, self.state.global_step)
        _record(self._metrics["train" if self.model.training else "eval"], metrics)

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **keywords: Any) -> Any:
        result = super()._get_per_token_logps_and_entropies(*arguments, **keywords)
        self._scored = result[0].detach()
        return result

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        """Logs the rollout's k3, from the loss's own forward pass."""
        has_logprobs = "sampling_per_token_logps" in inputs  # A `rollout_func` may give none.
        if not has_logprobs and self.vllm_importance_sampling_correction:
            raise QrefitError(
                "The rollout_func gave no logprobs, which importance sampling needs. "
                "Return them, or set vllm_importance_sampling_correction=False."
            )
        loss = super()._compute_loss(model, inputs)
        if has_logprobs:
            # Where a rollout serves several steps, TRL has scored it under the weights that sampled it.
            difference = inputs.get("old_per_token_logps", self._scored) - inputs["sampling_per_token_logps"]
            sampled = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
            difference = difference[sampled & ~difference.isnan()].float()
            sums = torch.stack([(difference.expm1() - difference).sum(), difference.new_tensor(len(difference))])
            total, count = self.accelerator.reduce(sums, reduction="sum").tolist()
            metrics = self._metrics["train" if self.model.training else "eval"]
            metrics["qrefit/k3"].append(total / count if count else math.nan)
        return loss


class _AroundTraining(TrainerCallback):
    """TRL syncs when the step's number has changed. At both ends of a run, a checkpoint may change only the weights."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._last_loaded_step = -1

    def on_train_end(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        trainer._policy.sync(trainer.model, trainer.state.global_step)
        trainer._last_loaded_step = trainer.state.global_step


class _Generation:
    """What `GRPOTrainer` calls of its `VLLMGeneration`."""

    def __init__(self, sync: Callable[[], None], policy: Policy, sampler: Sampler, sampling: Sampling) -> None:
        self.sync_weights = sync
        self._policy, self._sampler, self._sampling = policy, sampler, sampling

    def generate(
        self,
        prompts: list[list[int]],
        images: list[Any] | None,
        num_generations: int,
        profiler: AbstractContextManager[Any] | None = None,
    ) -> tuple[Any, ...]:
        """Each prompt is already there `num_generations` times. In a turn after tool calls, a process may have none."""
        if any(images or ()):
            raise QrefitError("A prompt or a tool's result has `images`, and rollouts send only text. Leave them out.")
        with profiler or nullcontext():
            completions = self._sampler.sample(prompts, self._sampling, self._policy.version) if prompts else []
        logprobs = [[[logprob] for logprob in each.logprobs] for each in completions]
        supports = [each.supports for each in completions] if self._sampling.supports else None
        return prompts, [each.tokens for each in completions], logprobs, None, supports

    def sleep(self) -> None:
        """TRL calls this after every rollout. The engine keeps its memory, as TRL's own server does."""


class _RolloutLoop(async_grpo_trainer.AsyncRolloutLoop):
    """TRL's rollout process, sampling from SGLang."""

    def __init__(self, *arguments: Any, server: Server, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._server, self._sampling = server, settings.async_sampling(self.config, self.eos_token_ids)

    async def generate_one_turn(self, prompt_ids: list[int]) -> Any:
        import aiohttp  # TRL needs it only for this trainer.

        server, width = self._server, self.num_sampler_logprobs
        body = server.request(self._sampling, width) | {"input_ids": prompt_ids}

        async def post() -> dict[str, Any]:
            async with self.session.post(f"{server.url}/generate", json=body, headers=server.headers) as response:
                if response.status >= 400:
                    text = await response.text()
                    raise aiohttp.ClientResponseError(response.request_info, (), status=response.status, message=text)
                return await response.json()

        try:
            reply = await self._retry(post, label="POST /generate", max_attempts=_ATTEMPTS)
        except aiohttp.ClientResponseError as error:
            raise server.refusal("/generate", error.status, error.message) from None
        completion = server.completion(reply, self._sampling, width)
        ids, logprobs = _padded(completion.likeliest, width) if completion.likeliest else (None, None)
        return async_grpo_trainer.TurnRecord(
            prompt_ids,
            completion.tokens,
            completion.logprobs,
            output_sampling_mask=completion.supports,
            output_sampler_ids=ids,
            output_sampler_logprobs=logprobs,
        )

    async def _check_sampling_replay(self) -> None:
        """TRL would read vLLM's configuration. `Server.completion` finds the same fault in the first reply."""

    async def _init_kv_cap(self) -> None:
        """TRL would size its concurrency from vLLM's metrics. SGLang queues what it has no room for."""

    async def _control_loop(self, stop_event: Any) -> None:
        """As `_init_kv_cap`, so `max_concurrent_rollouts` stays the limit."""


class AsyncGRPOTrainer(trl.AsyncGRPOTrainer):
    """TRL's `AsyncGRPOTrainer`, with a link in place of its weight transfer and SGLang in place of vLLM.

    Its further arguments are `GRPOTrainer`'s, but `engine` must be a URL. The engine's version is TRL's
    `model_version`, which counts syncs. As in TRL, running rollouts go on under the new weights, unless
    `link_options` has `in_flight="drain"`. A `loop_cls` of your own extends this class's.
    """

    loop_cls = _RolloutLoop
    _rollout_loop_kwargs: dict[str, Any]

    def __init__(
        self,
        *arguments: Any,
        engine: str,
        qat: bool = True,
        check: bool = True,
        link_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        options = {"in_flight": "continue", **(link_options or {})}
        args = _by_name(trl.AsyncGRPOTrainer, arguments, keywords).get("args") or trl.AsyncGRPOConfig
        settings.refuse([*settings.async_problems(args, engine, options), *self._loop_problems()])
        server = server_at(engine, options)
        self._rollout_loop_kwargs = {**self._rollout_loop_kwargs, "server": server}
        # The constructor takes no other transfer, and its own needs vLLM installed. TRL allows for there being none.
        with mock.patch.object(async_grpo_trainer, "WeightTransferClient", lambda **_: None):
            super().__init__(*arguments, **keywords)
        settings.refuse(settings.parallelism_problems(self.accelerator))
        self._policy = Policy(self.model, self.accelerator, engine, qat=qat, check=check, options=options)
        if self.args.token_budget is None:
            self.args.token_budget = server.context_length()

    @property
    def link(self) -> Link:
        """The link to the engine, for `verify`, `status` and `close`."""
        return self._policy.link

    def _loop_problems(self) -> Iterator[str]:
        if not issubclass(self.loop_cls, _RolloutLoop):
            yield "`loop_cls` would sample from vLLM. Derive it from the `loop_cls` of qrefit's AsyncGRPOTrainer."

    def _init_lora_sync(self, model: Any) -> bool:
        """Whether to serve an adapter apart from its base. A sync merges it."""
        return False

    def _sync_weight(self) -> None:
        """Each process sends its own shard, where TRL would gather all weights in the first."""
        started = time.perf_counter()
        (version,) = broadcast_object_list([self.model_version + 1])  # Only the first process resumes the count.
        metrics = self._policy.sync(self.model, version)
        # After the commit, so that no rollout is taken for newer than it is.
        self.model_version: int = version
        if self.rollout_worker is not None:
            self.rollout_worker.update_model_version(version)
        _record(self._metrics["train"], metrics | {"perf/weight_sync_s": time.perf_counter() - started})


def _by_name(trainer: type[Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    return dict(inspect.signature(trainer).bind(*arguments, **keywords).arguments)


def _record(log: MutableMapping[str, list[float]], metrics: Mapping[str, float]) -> None:
    """TRL logs the mean of each list. A mean of versions would say nothing, so only the last is kept."""
    log["qrefit/version"].clear()
    for name, value in metrics.items():
        log[name].append(value)


def _padded(rows: list[list[tuple[int, float]]], width: int) -> tuple[np.ndarray, np.ndarray]:
    """Token ids and log-probabilities as two arrays, in which TRL takes -1 for no token."""
    ids, logprobs = np.full((len(rows), width), -1, np.int64), np.full((len(rows), width), -np.inf, np.float32)
    for position, row in enumerate(rows):
        ids[position, : len(row)], logprobs[position, : len(row)] = zip(*row, strict=True)
    return ids, logprobs
