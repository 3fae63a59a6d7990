"""TRL's real AsyncGRPOTrainer and rollout process on real SGLang. On a CPU, its attention kernel is replaced."""

import peft
import pytest
import transformers

from tests.trl import jobs


def test_four_steps_with_quantized_rollouts_and_qat(folder, server, tmp_path):
    trainer, served = jobs.train_asynchronously(folder, server.url, tmp_path, temperature=0.7, token_budget=None)
    assert served == [(2, []), (3, []), (4, []), (5, [])] and jobs.logged(trainer, "qrefit/version") == [2, 3, 4, 5]
    assert trainer.args.token_budget == 512
    jobs.assert_rollouts_followed_the_weights(trainer)
    # The eight likeliest of 256 tokens, which score centering takes from the engine.
    assert all(0.3 < each < 0.95 for each in jobs.logged(trainer, "sampling/sampler_mass"))
    assert trainer.link.verify(transformers.AutoModelForCausalLM.from_pretrained(folder)), "training changed nothing"


@pytest.mark.sweep
@pytest.mark.parametrize("score_centering", [True, False])
def test_top_k_and_lora(folder, server, tmp_path, score_centering):
    lora = {"peft_config": peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"])}
    settings = {"top_k": 5, "score_centering": score_centering, "learning_rate": 1e-2}
    trainer, served = jobs.train_asynchronously(folder, server.url, tmp_path, lora, **settings)
    assert served == [(2, []), (3, []), (4, []), (5, [])]
    jobs.assert_rollouts_followed_the_weights(trainer)
    assert jobs.logged(trainer, "sampling/sampler_mass") == pytest.approx([1] * 4 if score_centering else [], abs=1e-3)
    assert trainer.link.verify(transformers.AutoModelForCausalLM.from_pretrained(folder)), "training changed nothing"
