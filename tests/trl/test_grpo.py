"""TRL's real GRPOTrainer, on real SGLang and on the embedded engine."""

import re

import datasets
import peft
import pytest
import torch
import transformers

import qrefit
from tests.sglang import tiny_models
from tests.sglang.servers import KEY
from tests.trl import jobs


def test_three_steps_with_quantized_rollouts_and_qat(folder, server, tmp_path):
    trainer = jobs.trainer(folder, server.url, jobs.config(tmp_path, max_steps=3), check=True)
    trainer.train()
    assert [(each.version, each.differing) for each in trainer.rollouts] == [(0, []), (1, []), (2, [])]
    assert jobs.logged(trainer, "qrefit/version") == [0, 1, 2]
    k3 = jobs.logged(trainer, "qrefit/k3")
    assert len(k3) == 3 and all(0 < each < jobs.K3_WITH_QAT for each in k3)
    assert min(jobs.logged(trainer, "qrefit/bytes_sent")) > 0
    assert server.version() == "3" and trainer.link.verify(trainer.model) == []
    assert trainer.link.verify(transformers.AutoModelForCausalLM.from_pretrained(folder)), "training changed nothing"


@pytest.mark.parametrize("corrected", [True, False])
def test_the_loss_weights_each_token_by_its_importance_ratio(folder, server, tmp_path, corrected):
    """Without QAT the ratios are far from 1. The loss and k3 are worked out again from a plain forward pass."""
    importance = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 1.1}
    importance["vllm_importance_sampling_correction"] = corrected
    args = jobs.config(tmp_path, router_aux_loss_coef=0.0, bf16=False, **importance)
    trainer = jobs.trainer(folder, server.url, args, qat=False)
    trainer.train()
    (rollout,), model = trainer.rollouts, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours, advantages = [], []
    for prompt, tokens, advantage in zip(
        rollout.rows("prompt"), rollout.rows("completion"), rollout.batch["advantages"], strict=True
    ):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
        ours.append(logits.log_softmax(-1)[range(len(tokens)), tokens])
        advantages.append(advantage.expand(len(tokens)))
    ours, advantages = torch.cat(ours), torch.cat(advantages)
    theirs = rollout.batch["sampling_per_token_logps"][rollout.batch["completion_mask"].bool()]
    plain, weighted = -advantages.mean().item(), -((ours - theirs).exp().clamp(max=1.1) * advantages).mean().item()
    assert jobs.logged(trainer, "loss") == [pytest.approx(weighted if corrected else plain, abs=1e-5)]
    assert jobs.logged(trainer, "qrefit/k3") == [pytest.approx(qrefit.k3(ours, theirs), rel=1e-3)]
    assert qrefit.k3(ours, theirs) > jobs.K3_WITHOUT_QAT


def test_a_chat_prompt_goes_through_its_template(folder, engine, tmp_path):
    trainer = jobs.trainer(folder, engine, jobs.config(tmp_path, chat_template_kwargs={"opening": "Well,"}))
    trainer.train()
    (rollout,) = trainer.rollouts
    rendered = {f"<|im_start|>user\n{each}<|im_end|>\n<|im_start|>assistant\nWell," for each in jobs.QUESTIONS}
    assert set(trainer.processing_class.batch_decode(rollout.rows("prompt"))) <= rendered
    assert len({tuple(each) for each in rollout.rows("completion")}) == 8
    assert_sampled_from(jobs.logits(folder, rollout), rollout)


def test_a_plain_prompt_goes_as_it_is(folder, engine, tmp_path):
    texts = datasets.Dataset.from_dict({"prompt": jobs.QUESTIONS})
    trainer = jobs.trainer(folder, engine, jobs.config(tmp_path), train_dataset=texts)
    trainer.train()
    (rollout,) = trainer.rollouts
    assert set(trainer.processing_class.batch_decode(rollout.rows("prompt"))) <= set(jobs.QUESTIONS)
    assert_sampled_from(jobs.logits(folder, rollout), rollout)


def assert_sampled_from(logits, rollout):
    """The engine's log-probabilities are those of these logits."""
    reported = rollout.rows("completion", "sampling_per_token_logps")
    for scores, tokens, logprobs in zip(logits, rollout.rows("completion"), reported, strict=True):
        assert logprobs == pytest.approx(scores.log_softmax(-1)[range(len(tokens)), tokens].tolist(), abs=0.15)


def one_rollout(folder, engine, output, **settings):
    trainer = jobs.trainer(folder, engine, jobs.config(output, **settings))
    trainer.train()
    return trainer.rollouts[0], jobs.logged(trainer, "qrefit/k3")[0]


def test_temperature_and_length(folder, engine, tmp_path):
    rollout, k3 = one_rollout(folder, engine, tmp_path, temperature=2.0, max_completion_length=5)
    assert max(map(len, rollout.rows("completion"))) == 5 and k3 < jobs.K3_WITH_QAT
    assert_sampled_from([each / 2 for each in jobs.logits(folder, rollout)], rollout)


# The settings, and how many tokens they leave of a position's probabilities in falling order.
TRUNCATIONS = {
    "top_k": ({"top_k": 3}, lambda ranked: 3),
    "top_p": ({"top_k": 200, "top_p": 0.4}, lambda ranked: int((ranked.cumsum(0) < 0.4).sum()) + 1),
    "min_p": ({"top_k": 200, "min_p": 0.3}, lambda ranked: int((ranked >= 0.3 * ranked[0]).sum())),
}


@pytest.mark.parametrize("name", TRUNCATIONS)
def test_both_sides_normalize_over_what_truncation_leaves(folder, engine, tmp_path, name):
    settings, size = TRUNCATIONS[name]
    rollout, k3 = one_rollout(folder, engine, tmp_path, **settings)
    truncated, wrong, total = [], 0, 0
    for logits, supports in zip(jobs.logits(folder, rollout), rollout.rows("completion", "sampling_mask"), strict=True):
        truncated.append(torch.full_like(logits, -torch.inf))
        for position, padded in enumerate(supports):
            support, ranked = [token for token in padded if token >= 0], logits[position].softmax(-1).sort(0, True)
            expected = set(ranked.indices[: size(ranked.values)].tolist())
            wrong, total = wrong + len(expected ^ set(support)), total + len(expected)
            truncated[-1][position, support] = logits[position, support]
    assert wrong < 0.2 * total  # Rounding moves a token that lies on the edge.
    assert_sampled_from(truncated, rollout)
    assert k3 < jobs.K3_WITH_QAT


def test_top_p_needs_no_top_k_without_importance_sampling(folder, engine, tmp_path):
    rollout, _ = one_rollout(folder, engine, tmp_path, top_p=0.01, vllm_importance_sampling_correction=False)
    logits = jobs.logits(folder, rollout)
    for scores, tokens in zip(logits, rollout.rows("completion"), strict=True):
        assert (scores.amax(-1) - scores[range(len(tokens)), tokens]).max() < 0.15
    assert_sampled_from(logits, rollout)


def test_a_repetition_penalty(folder, engine, tmp_path):
    """Below 1 it rewards repetition, which no run without it shows by chance."""
    settings = {"vllm_importance_sampling_correction": False, "max_completion_length": 16}
    rollout, _ = one_rollout(folder, engine, tmp_path, repetition_penalty=0.05, **settings)
    fresh = [set(c) - set(p) for p, c in zip(rollout.rows("prompt"), rollout.rows("completion"), strict=True)]
    assert sum(map(len, fresh)) < 8 * 5


def test_a_completion_ends_with_its_first_stop_token(folder, engine, tmp_path):
    stops = list(range(3, 256, 2))
    settings = {"generation_kwargs": {"stop_token_ids": stops}, "max_completion_length": 64}
    rollout, _ = one_rollout(folder, engine, tmp_path, **settings)
    for tokens in rollout.rows("completion"):
        assert [token in (*stops, 2) for token in tokens] == [False] * (len(tokens) - 1) + [True]


def test_a_rollout_that_serves_two_steps_costs_one_sync(folder, server, tmp_path):
    trainer = jobs.trainer(folder, server.url, jobs.config(tmp_path, max_steps=4, num_iterations=2, beta=0.1))
    before = trainer.link.status()[0].counts["syncs"]
    trainer.train()
    assert [(each.version, each.differing) for each in trainer.rollouts] == [(0, []), (2, [])]
    assert trainer.link.status()[0].counts["syncs"] == before + 3
    assert max(jobs.logged(trainer, "qrefit/k3")) < jobs.K3_WITH_QAT


def test_evaluation_samples_from_the_weights_of_its_step(folder, server, tmp_path):
    args = jobs.config(tmp_path, max_steps=2, eval_strategy="steps", eval_steps=1, per_device_eval_batch_size=16)
    trainer = jobs.trainer(folder, server.url, args, eval_dataset=jobs.chats())
    trainer.train()
    assert [(each.version, each.differing) for each in trainer.rollouts] == [(0, []), (1, []), (1, []), (2, [])]
    assert max(jobs.logged(trainer, "eval_qrefit/k3")) < jobs.K3_WITH_QAT


def test_lora_is_merged(folder, tmp_path):
    engine = qrefit.EmbeddedEngine(folder, qrefit.Recipe(linear="mxfp4", activations=False))
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "o_proj"])
    args = jobs.config(tmp_path, max_steps=3, learning_rate=1e-2, beta=0.1)
    trainer = jobs.trainer(folder, engine, args, peft_config=lora, check=True)
    trainer.train()
    assert [(each.version, each.differing) for each in trainer.rollouts] == [(0, []), (1, []), (2, [])]
    assert max(jobs.logged(trainer, "qrefit/k3")) < jobs.K3_WITH_QAT
    first, *_, last = jobs.logged(trainer, "kl")
    assert first == pytest.approx(0, abs=1e-6) and last > 1e-3
    assert trainer.link.verify(transformers.AutoModelForCausalLM.from_pretrained(folder))


def test_a_resumed_run_refits_a_fresh_engine_first(folder, tmp_path):
    """With the NVFP4 activation scales that the first run had measured."""
    dense = tmp_path / "dense"
    tiny_models.build(tiny_models.llama, 0).save_pretrained(dense)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def job():
        engine = qrefit.EmbeddedEngine(dense, qrefit.Recipe(linear="nvfp4"))
        args = jobs.config(tmp_path, max_steps=3, save_strategy="steps", save_steps=2)
        trainer, served = jobs.trainer(dense, engine, args, processing_class=tokenizer), {}

        def note(completions, trainer_state, **_):
            served[trainer_state.global_step] = {name: each.clone() for name, each in engine.live_tensors().items()}
            return [float(len(each[0]["content"])) for each in completions]

        trainer.reward_funcs[0] = note
        return trainer, served

    (first, before), (resumed, after) = job(), job()
    first.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert [(each.version, each.differing) for each in resumed.rollouts] == [(2, [])]
    torch.testing.assert_close(after[2], before[2], rtol=0, atol=0)


def test_turns_after_a_tool_call_come_from_the_engine_too(folder, server, tmp_path):
    trainer = jobs.trainer_with_a_tool(folder, server.url, tmp_path)
    trainer.train()
    (rollout,) = trainer.rollouts
    texts = trainer.processing_class.batch_decode(rollout.rows("completion"))
    assert any(re.search(r"</tool_call>.*<\|im_start\|>tool\npong.*assistant\n.", text, re.DOTALL) for text in texts)
    assert jobs.logged(trainer, "qrefit/k3")[0] < jobs.K3_WITH_QAT


@pytest.mark.filterwarnings("ignore:You are using `rollout_func`")
def test_a_rollout_func_of_ones_own_finds_the_engine_refitted(folder, server, tmp_path):
    versions = []

    def rollout(prompts, trainer):
        sampling = {"max_new_tokens": 4, "top_k": -1, "presence_penalty": 0}
        replies = [
            each["meta_info"] for each in server.generate(input_ids=[[5, 6]] * 8, sampling_params=sampling).json()
        ]
        versions.append(replies[0]["weight_version"])
        logprobs, tokens = ([[each[i] for each in reply["output_token_logprobs"]] for reply in replies] for i in (0, 1))
        return {"prompt_ids": [[5, 6]] * 8, "completion_ids": tokens, "logprobs": logprobs}

    trainer = jobs.trainer(folder, server.url, jobs.config(tmp_path, max_steps=2), rollout_func=rollout)
    trainer.train()
    assert versions == ["0", "1"] and max(jobs.logged(trainer, "qrefit/k3")) < jobs.K3_WITH_QAT


def test_a_rollout_func_without_logprobs_needs_the_correction_off(folder, engine, tmp_path):
    def trainer(**settings):
        rollout = {"prompt_ids": [[5, 6]] * 8, "completion_ids": [[7, 8]] * 8, "logprobs": None}
        config = jobs.config(tmp_path, max_steps=1, **settings)
        return jobs.trainer(folder, engine, config, rollout_func=lambda prompts, trainer: rollout)

    with pytest.raises(qrefit.QrefitError, match="gave no logprobs"):
        trainer().train()
    assert trainer(vllm_importance_sampling_correction=False).train().global_step == 1


def test_training_sends_weights_that_changed_since_an_evaluation(folder, server, tmp_path):
    trainer = jobs.trainer(folder, server.url, jobs.config(tmp_path), eval_dataset=jobs.chats())
    trainer.evaluate()
    trainer.model.lm_head.weight.data /= 2
    trainer.train()
    assert trainer.rollouts[-1].differing == []


def test_the_check_stops_a_model_that_the_engine_does_not_compute(folder, server, tmp_path):
    args = jobs.config(tmp_path, model_init_kwargs={"hidden_act": "relu"})
    trainer = jobs.trainer(folder, server.url, args, check=True)
    with pytest.raises(qrefit.QrefitError, match="does not compute this model at version 0"):
        trainer.train()
    assert not trainer.rollouts


def test_a_rollout_from_other_weights_is_an_error(folder, engine, tmp_path):
    trainer = jobs.trainer(folder, engine, jobs.config(tmp_path), eval_dataset=jobs.chats())
    trainer.evaluate()
    with qrefit.connect(engine, api_key=KEY) as other:
        other.sync(trainer.model, version=7)
    with pytest.raises(qrefit.QrefitError, match=r"sampled from version 7 .* has sent version 0"):
        trainer.evaluate()
