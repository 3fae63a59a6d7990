"""What the tests of QAT do with a trainer's model."""

import torch


def tokens(seed=0, length=12):
    return torch.randint(3, 250, (2, length), generator=torch.Generator().manual_seed(seed))


def logprobs(model, ids):
    logits = model(input_ids=ids, use_cache=False).logits
    return logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


def gradients(model, ids):
    model.zero_grad()
    logprobs(model, ids).sum().backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def engine_scales(engine):
    return {name: float(tensor) for name, tensor in engine.live_tensors().items() if name.endswith("input_scale")}


def assert_same(ours, theirs):
    assert ours and list(ours) == list(theirs)
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []
