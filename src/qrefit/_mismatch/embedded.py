"""Samples from an embedded engine, a token at a time, as a server decodes."""

from collections.abc import Sequence

import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from qrefit._errors import QrefitError
from qrefit._mismatch.samples import Sample, Sampling, recorded_routing
from qrefit.engines._embedded import EmbeddedEngine


class _Draw(LogitsProcessor):
    """Draws each token itself, so that one step's logits are all that is ever held."""

    def __init__(self, routing: dict[int, torch.Tensor], generator: torch.Generator) -> None:
        self._routing, self._generator = routing, generator
        self.tokens: list[torch.Tensor] = []
        self.logprobs: list[torch.Tensor] = []
        self.experts: dict[int, list[torch.Tensor]] = {}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logprobs = scores.float().log_softmax(-1)
        if logprobs.isnan().any():
            raise QrefitError("The engine's logits hold NaN or infinity. Check that the checkpoint runs in its dtype.")
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        uniform = torch.rand(len(scores), 1, dtype=torch.float64, generator=self._generator).to(scores.device)
        tokens = torch.searchsorted(cumulative, (1 - uniform) * cumulative[:, -1:])
        self.tokens.append(tokens[:, 0])
        self.logprobs.append(logprobs.gather(-1, tokens)[:, 0])
        for layer, experts in self._routing.items():
            self.experts.setdefault(layer, []).append(experts.unflatten(0, (len(scores), -1))[:, -1])
        return torch.full_like(scores, -torch.inf).scatter_(-1, tokens, 0.0)


def sample_embedded(engine: EmbeddedEngine, sampling: Sampling) -> list[Sample]:
    """The log-probabilities are those of decoding. A second pass over the tokens would hide the floor."""
    generator = torch.Generator().manual_seed(sampling.seed)
    # A checkpoint's own settings, such as a repetition penalty, would change the policy.
    settings, engine._model.generation_config = engine._model.generation_config, GenerationConfig()
    try:
        return [sample for batch in sampling.batches() for sample in _decode(engine, batch, sampling, generator)]
    finally:
        engine._model.generation_config = settings


def _decode(
    engine: EmbeddedEngine, prompts: Sequence[list[int]], sampling: Sampling, generator: torch.Generator
) -> list[Sample]:
    width = max(map(len, prompts))
    with recorded_routing(engine._model) as routing:
        draw = _Draw(routing, generator)
        engine.generate(
            [[0] * (width - len(prompt)) + prompt for prompt in prompts],
            [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts],
            max_new_tokens=sampling.max_tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=list(sampling.stop_tokens) or None,
            pad_token_id=0,
            logits_processor=LogitsProcessorList([draw]),
        )
    logprobs = torch.stack(draw.logprobs, 1).cpu()
    experts = {layer: torch.stack(steps, 1).cpu() for layer, steps in draw.experts.items()}
    samples = []
    for row, tokens in enumerate(torch.stack(draw.tokens, 1).tolist()):
        end = next((place + 1 for place, token in enumerate(tokens) if token in sampling.stop_tokens), len(tokens))
        routed = {layer: chosen[row, :end] for layer, chosen in experts.items()}
        samples.append(Sample(prompts[row], tokens[:end], logprobs[row, :end], routed))
    return samples
