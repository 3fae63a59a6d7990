"""Samples from an engine in the trainer's process."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from qrefit._errors import QrefitError
from qrefit.engines._embedded import EmbeddedEngine
from qrefit.integrations.trl._sampling import Completion, Sampling, other_version

# `generate` keeps the whole vocabulary's scores for every step of every sequence.
_SCORE_BYTES = 4 << 30


@dataclass(frozen=True)
class Embedded:
    engine: EmbeddedEngine

    def sample(self, prompts: Sequence[list[int]], sampling: Sampling, version: int) -> list[Completion]:
        if self.engine.version != version:
            raise QrefitError(other_version("The embedded engine", self.engine.version, version))
        vocabulary = self.engine._model.config.get_text_config().vocab_size
        rows = max(_SCORE_BYTES // (4 * vocabulary * sampling.max_tokens), 1)
        batches = (prompts[first : first + rows] for first in range(0, len(prompts), rows))
        return [completion for batch in batches for completion in self._generate(batch, sampling)]

    def _generate(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
        width, padding = max(map(len, prompts)), sampling.stop_tokens[0]
        # Scores are after truncation. Without supports, the trainer normalizes over the whole vocabulary.
        raw = sampling.truncates and not sampling.supports
        output = self.engine.generate(
            torch.tensor([[padding] * (width - len(prompt)) + prompt for prompt in prompts]),
            torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]),
            do_sample=True,
            num_beams=1,
            num_return_sequences=1,
            max_new_tokens=sampling.max_tokens,
            temperature=float(sampling.temperature),
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=float(sampling.repetition_penalty),
            eos_token_id=list(sampling.stop_tokens),
            pad_token_id=padding,
            return_dict_in_generate=True,
            output_logits=raw,
            output_scores=not raw,
        )
        completions = []
        for row, tokens in enumerate(output.sequences[:, width:].tolist()):
            length = next((i + 1 for i, token in enumerate(tokens) if token in sampling.stop_tokens), len(tokens))
            scores = torch.stack([step[row] for step in (output.logits if raw else output.scores)[:length]]).float()
            logprobs = (scores / sampling.temperature if raw else scores).log_softmax(-1)
            supports = [each.isfinite().nonzero()[:, 0].tolist() for each in scores] if sampling.supports else None
            completions.append(Completion(tokens[:length], logprobs[range(length), tokens[:length]].tolist(), supports))
        return completions
