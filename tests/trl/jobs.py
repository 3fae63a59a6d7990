"""A tiny model, and GRPO jobs on it whose rollouts are written down."""

from dataclasses import dataclass
from unittest import mock

import datasets
import tokenizers
import torch
import transformers
import trl
import trl.chat_template_utils

import qrefit
from qrefit.integrations.trl import AsyncGRPOTrainer, GRPOTrainer
from tests.sglang import tiny_models
from tests.sglang.servers import KEY
from tests.trl import cpu_attention

QUESTIONS = ["1 + 1?", "What is 12 + 30?", "Name a colour.", "Why?"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening | default('') }}{% endif %}"
)
# With QAT, k3 is what BF16 kernels leave. Without, it is the rounding of the experts.
K3_WITH_QAT, K3_WITHOUT_QAT = 2e-3, 1e-2
DIFFERENCE_WITH_QAT = 0.05  # The mean distance between the two log-probabilities of a token.


def new_tokenizer(size):
    """A token for each byte, as far as they go. ASCII comes first."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = list(dict.fromkeys([*SPECIAL, "Ġ", "Ċ", *letters]))[:size]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], eos_token="<|im_end|>", extra_special_tokens=SPECIAL)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def save_model(folder):
    """Its experts matter to its output, and its next tokens are far from equally likely."""
    tokenizer = new_tokenizer(256)
    tokenizer.save_pretrained(folder)
    model = tiny_models.build(tiny_models.qwen3_moe, 0)
    # Every token goes to all experts, so that no test depends on a near tie in the router.
    model.config.num_experts_per_tok = 4
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    for name, tensor in model.state_dict().items():
        if name.endswith(("post_attention_layernorm.weight", "input_layernorm.weight")):
            tensor += 1
        elif name == "model.norm.weight":
            tensor += 2
        elif name.endswith("o_proj.weight"):
            tensor /= 8
    model.save_pretrained(folder)
    return folder


def chats(times=1):
    return datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": each}] for each in QUESTIONS * times]})


def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) + ids[0] / 256 for ids in completion_ids]


def config(output, kind=trl.GRPOConfig, **settings):
    defaults = {"max_steps": 1, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_completion_length": 8}
    defaults |= {"per_device_train_batch_size": 8, "num_generations": 4, "use_cpu": True, "bf16": True}
    defaults |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return kind(str(output), **defaults | settings)


@dataclass
class Rollout:
    """A batch as TRL's loss gets it, and the engine's state when it was sampled."""

    batch: dict
    version: int
    differing: list[str]

    def rows(self, kind, values=None):
        """Each prompt's or completion's tokens, or other `values` of them, without the padding."""
        values = self.batch[values or f"{kind}_ids"]
        return [row[mask.bool()].tolist() for row, mask in zip(values, self.batch[f"{kind}_mask"], strict=True)]


class Watched(GRPOTrainer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.rollouts = []

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self.rollouts.append(Rollout(batch, served_version(self), self.link.verify(self.model)))
        return batch


def trainer(folder, engine, args, **keywords):
    defaults = {"train_dataset": chats(times=2), "link_options": {"api_key": KEY}, "check": False}
    return Watched(str(folder), even_tokens, args, engine=engine, **defaults | keywords)


def ping(number: int) -> str:
    """Answers.

    Args:
        number: Any number.
    """
    return "pong"


def trainer_with_a_tool(folder, engine, output, **settings):
    """Half of its tokens are each a whole call and end a turn, so that a random model uses the tool."""
    tokenizer = new_tokenizer(128)
    tokenizer.add_tokens(
        [f'<tool_call>\n{{"name": "ping", "arguments": {{"number": {i}}}}}\n</tool_call>' for i in range(128)]
    )
    tokenizer.response_template = trl.chat_template_utils.qwen3_template
    settings |= {"generation_kwargs": {"stop_token_ids": list(range(128, 256))}, "max_completion_length": 64}
    return trainer(folder, engine, config(output, **settings), processing_class=tokenizer, tools=[ping])


def served_version(trainer):
    """Asks the engine, in a process that has one."""
    return next((each.version for each in trainer.link.status()), None)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def logits(folder, rollout):
    """For each completion, the logits from which its tokens were drawn at step 0. No trainer is involved."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        for name, stack in model.named_parameters():
            if ".experts." in name:
                stack.copy_(torch.stack([qrefit.fake_quantize(each, "mxfp4") for each in stack]))
        return [
            model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].float()
            for prompt, completion in zip(rollout.rows("prompt"), rollout.rows("completion"), strict=True)
        ]


def train_asynchronously(folder, url, output, keywords=None, **settings):
    """Four steps. Returns the trainer, and the engine's state after each step.

    TRL fetches a batch ahead, so a step's rollouts are older than its weights. Only the first step changes the weights
    here, so that the last one's rollouts agree with the trainer again, if they came from the refitted engine.
    """
    served = []

    class Watch(transformers.TrainerCallback):
        def on_log(self, *_, logs, optimizer, **__):
            for group in optimizer.param_groups:
                group["lr"] = 0.0
            if "loss" in logs:
                served.append((served_version(job), job.link.verify(job.model)))

    settings = {"max_steps": 4, "max_staleness": 0, "max_concurrent_rollouts": 8, "token_budget": 128} | settings
    args = config(output, trl.AsyncGRPOConfig, **settings)
    keywords = {"callbacks": [Watch()], "engine": url, "link_options": {"api_key": KEY}} | (keywords or {})
    without_a_gpu = {"_flash_attn": lambda _: cpu_attention, "get_peak_flops_per_device": lambda *_: None}
    with mock.patch.multiple("trl.trainer.async_grpo_trainer", **without_a_gpu):
        job = AsyncGRPOTrainer(str(folder), even_tokens, args, chats(), **keywords)
        job.train()
    return job, served


def assert_rollouts_followed_the_weights(trainer):
    first, stale, *_, last = logged(trainer, "sampling/sampling_logp_difference/mean")
    assert max(first, last) < DIFFERENCE_WITH_QAT < stale, (first, stale, last)
