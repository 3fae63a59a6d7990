import pytest
import torch
from transformers import AutoModelForCausalLM

import qrefit
from qrefit._mismatch import trainer
from qrefit._mismatch.embedded import sample_embedded
from qrefit._mismatch.samples import Sampling

PROMPTS = [[5, 6, 7, 8, 9], [10, 11], [12]] * 3


@pytest.fixture(scope="module")
def model(moe_folder):
    return AutoModelForCausalLM.from_pretrained(moe_folder)


@pytest.fixture(scope="module")
def engine(moe_folder):
    engine = qrefit.EmbeddedEngine(moe_folder, None, device="cpu")
    # None of these may reach the samples.
    engine._model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=3.0)
    return engine


def test_both_sides_agree_with_a_plain_pass_over_each_sequence(engine, model, monkeypatch):
    monkeypatch.setattr(trainer, "BATCH_TOKENS", 24)
    stops = range(0, 256, 6)
    samples = sample_embedded(engine, Sampling(PROMPTS, 6, stops, batch_size=4))
    assert [sample.prompt for sample in samples] == PROMPTS and len({len(sample.tokens) for sample in samples}) > 1
    agreeing = []
    for sampled, scored in zip(samples, trainer.score(model, samples), strict=True):
        assert not set(sampled.tokens[:-1]) & set(stops) and (sampled.tokens[-1] in stops or len(sampled.tokens) == 6)
        span = slice(len(sampled.prompt) - 1, -1)
        with torch.no_grad():
            output = model(torch.tensor([sampled.prompt + sampled.tokens]), output_router_logits=True)
        expected = output.logits[0, span].float().log_softmax(-1)[range(len(sampled.tokens)), sampled.tokens]
        experts = output.router_logits[1][span].topk(2).indices.sort().values
        for side in (sampled, scored):
            agreeing += ((side.logprobs - expected).abs() < 0.1).tolist()
            agreeing += (side.experts[1].sort().values == experts).all(-1).tolist()
    # BF16 rounding may tip a router now and then.
    assert sum(agreeing) / len(agreeing) > 0.95


def test_tokens_are_drawn_from_the_models_own_distribution(engine, model):
    samples = sample_embedded(engine, Sampling([[7]] * 4000, 1, batch_size=4000))
    drawn = torch.tensor([sample.tokens[0] for sample in samples]).bincount(minlength=256) / 4000
    with torch.no_grad():
        expected = model(torch.tensor([[7]])).logits[0, 0].float().softmax(-1)
    assert (drawn - expected).abs().max() < 0.025


def test_the_seed_decides_the_samples(engine):
    def tokens(seed):
        return [sample.tokens for sample in sample_embedded(engine, Sampling(PROMPTS, 2, seed=seed))]

    assert tokens(1) == tokens(1) != tokens(2)
