"""The trainer's side: one forward pass over each whole sequence."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from qrefit._manifest import Manifest
from qrefit._manifest.architecture import meta_model
from qrefit._mismatch.samples import Sample, recorded_routing
from qrefit._qat import disable_qat, enable_qat
from qrefit._recipe import Recipe
from qrefit._weights import Checkpoint
from qrefit._weights.scales import OWNER, ScaleState
from qrefit._weights.widened import Widened

BATCH_TOKENS = 2048


def load_trainer(checkpoint: Checkpoint, manifest: Manifest, device: torch.device) -> Any:
    """The model in the dtype that it computes in under mixed precision, which is the engine's."""
    disable_progress_bar()
    dtype = next(entry.dtype for entry in manifest.entries if entry.role != "other")
    blank = meta_model(checkpoint.config)
    if isinstance(checkpoint, Widened):  # From the folder, transformers would build FP8 layers.
        model = type(blank).from_pretrained(None, config=blank.config, state_dict=dict(checkpoint), dtype=dtype)
    else:
        model = type(blank).from_pretrained(checkpoint.folder, dtype=dtype)
    return model.to(device).eval().requires_grad_(False)


@contextmanager
def with_qat(model: Any, recipe: Recipe, scales: ScaleState | None = None) -> Iterator[None]:
    """QAT for the length of a block, with these NVFP4 activation scales."""
    enable_qat(model, recipe)
    try:
        if scales is not None and OWNER in vars(model):
            vars(model)[OWNER].restore(scales)
        yield
    finally:
        disable_qat(model)


def batches(samples: Sequence[Sample]) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Indices of sequences of about one length, and their inputs. Padding is on the right, so it needs no mask."""
    inputs = [sample.prompt + sample.tokens[:-1] for sample in samples]
    waiting = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
    while waiting:
        width = len(inputs[waiting[0]])
        size = max(BATCH_TOKENS // width, 1)
        chosen, waiting = waiting[:size], waiting[size:]
        yield chosen, torch.tensor([inputs[index] + [0] * (width - len(inputs[index])) for index in chosen])


def predictions(model: Any, samples: Sequence[Sample]) -> Iterator[tuple[int, torch.Tensor, dict[int, torch.Tensor]]]:
    """For each sequence, in any order: its index, and the logits and experts that go with its sampled tokens."""
    for chosen, ids in batches(samples):
        with torch.no_grad(), recorded_routing(model) as routing:
            logits = model(input_ids=ids.to(model.device), use_cache=False).logits
        experts = {layer: rows.unflatten(0, ids.shape).cpu() for layer, rows in routing.items()}
        for row, index in enumerate(chosen):
            start = len(samples[index].prompt) - 1
            span = slice(start, start + len(samples[index].tokens))
            yield index, logits[row, span], {layer: rows[row, span] for layer, rows in experts.items()}


def score(model: Any, samples: Sequence[Sample]) -> list[Sample]:
    """The same sequences, with this model's log-probabilities and routing."""
    scored = list(samples)
    for index, logits, experts in predictions(model, samples):
        sample = samples[index]
        tokens = torch.tensor(sample.tokens, device=logits.device)
        logprobs = logits.float().log_softmax(-1).gather(-1, tokens[:, None])[:, 0]
        scored[index] = Sample(sample.prompt, sample.tokens, logprobs.cpu(), experts)
    return scored
