"""Reads TRL's configuration. A setting that the rollout cannot honour is refused by name."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from qrefit._errors import RecipeError
from qrefit.integrations.trl._sampling import Sampling

_OTHER_GENERATORS = (
    "use_vllm",
    "use_transformers_paged",
    "use_transformers_continuous_batching",
    "transformers_continuous_batching_config",
    "cache_implementation",
)
# TRL names these for vLLM, but they belong to the loss.
_IMPORTANCE = "vllm_importance_sampling_"
_OR_NO_CORRECTION = f"or set `{_IMPORTANCE}correction=False`"


def refuse(problems: Iterable[str]) -> None:
    """Raises one error for all of them, so that one edit mends a configuration."""
    if lines := list(problems):
        raise RecipeError("qrefit cannot run TRL with these settings:\n" + "\n".join(f"- {line}" for line in lines))


def grpo_problems(args: Any, arguments: Mapping[str, Any]) -> Iterator[str]:
    """Of a `GRPOConfig`, and of the trainer's other arguments."""
    yield from _unused(args, honoured=())
    yield from _of_sampling(args)
    if arguments.get("quantization_config") or "quantization_config" in (args.model_init_kwargs or {}):
        yield "`quantization_config` quantizes the trainer's weights, and a sync needs them whole. Leave it out."
    for name in sorted((args.generation_kwargs or {}).keys() - {"stop_token_ids"}):
        yield (
            f"`generation_kwargs[{name!r}]` is not sent to the engine. It takes `stop_token_ids` from there, and "
            "other sampling settings from the configuration's own fields."
        )
    if not args.vllm_importance_sampling_correction:
        return
    for name, is_set in (("top_p", args.top_p < 1), ("min_p", bool(args.min_p))):
        if is_set and args.top_k <= 0:
            yield (
                f"`{name}` needs `top_k`, which bounds the set of tokens that the engine reports for importance "
                f"sampling. Set a wide one, such as `top_k=512`, {_OR_NO_CORRECTION}."
            )
    if args.repetition_penalty != 1:
        yield (
            "`repetition_penalty` changes the engine's log-probabilities and not the trainer's, so every importance "
            f"ratio would be wrong. Leave it out, {_OR_NO_CORRECTION}."
        )
    if args.loss_type == "vespo" and not args.vllm_importance_sampling_mode.startswith("token"):
        yield f"`loss_type='vespo'` needs a ratio for each token. Set `{_IMPORTANCE}mode='token_truncate'`."


def async_problems(args: Any, engine: Any, link_options: Mapping[str, Any]) -> Iterator[str]:
    """Of an `AsyncGRPOConfig`, and of the trainer's other arguments."""
    yield from _unused(args, honoured=("vllm_server_timeout",))
    yield from _of_sampling(args)
    if not isinstance(engine, str):
        yield "`engine` must be a server's URL, since the asynchronous trainer samples in another process."
    if link_options.get("in_flight") == "abort":
        yield "`in_flight='abort'` would end the running rollouts at every sync. Use 'continue' or 'drain'."


def parallelism_problems(accelerator: Any) -> Iterator[str]:
    kind = accelerator.distributed_type
    if kind in ("DEEPSPEED", "MEGATRON_LM"):
        yield f"`{kind.value.lower()}` keeps the weights where a sync does not read them. Use DDP or FSDP2."
    if kind == "FSDP" and not accelerator.is_fsdp2:
        yield "`fsdp` of version 1 flattens the weights, and a sync reads shards. Set its version to 2."
    if accelerator.parallelism_config is not None and accelerator.parallelism_config.tp_size > 1:
        yield "`tp_size` above 1 needs equal rollouts on several processes, and each samples its own. Use FSDP2."


def _unused(args: Any, honoured: Sequence[str]) -> Iterator[str]:
    """By a rule and not a list, so that it covers the vLLM settings of a later TRL."""
    for field in dataclasses.fields(args):
        name = field.name
        of_vllm = name.startswith("vllm_") and not name.startswith(_IMPORTANCE) and name not in honoured
        if (of_vllm or name in _OTHER_GENERATORS) and getattr(args, name) != field.default:
            yield f"`{name}` is for TRL's own ways to generate, which `engine` replaces. Leave it out."


def _of_sampling(args: Any) -> Iterator[str]:
    if args.temperature <= 0:
        yield "`temperature` must be above 0, since the trainer divides its logits by it."
    if args.max_completion_length is None:
        yield "`max_completion_length` is None. Give the most tokens that a completion may have."


def grpo_sampling(args: Any, eos_tokens: Sequence[int]) -> Sampling:
    stop_tokens = (*eos_tokens, *(args.generation_kwargs or {}).get("stop_token_ids", ()))
    supports = args.top_k > 0 and args.vllm_importance_sampling_correction
    return _sampling(args, args.repetition_penalty, stop_tokens, supports)


def async_sampling(args: Any, eos_tokens: Sequence[int]) -> Sampling:
    """That trainer has no penalty, and its loss always divides by the engine's probabilities."""
    return _sampling(args, 1.0, eos_tokens, supports=args.top_k > 0)


def _sampling(args: Any, repetition_penalty: float, stop_tokens: Sequence[int], supports: bool) -> Sampling:
    return Sampling(
        max_tokens=args.max_completion_length,
        temperature=args.temperature,
        top_k=max(args.top_k, 0),
        top_p=args.top_p,
        min_p=args.min_p or 0.0,
        repetition_penalty=repetition_penalty,
        stop_tokens=tuple(stop_tokens),
        supports=supports,
    )
