"""What `qrefit demo` does: a trainer and an embedded engine in one process, and a link between them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from transformers import AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import qrefit
from qrefit._weights import Checkpoint

QUESTION = "What is a refit?"
LESSONS = {
    QUESTION: "A refit gives a running engine the trainer's newest weights.",
    "What is the capital of France?": "The capital of France is Paris.",
}
# The mismatch is measured on text that training never sees, where the model is not sure of each token.
STORY = "Once upon a time, in a town by the sea,"
SAMPLES, NEW_TOKENS, ANSWER_TOKENS = 16, 12, 24


@dataclass(frozen=True)
class Step:
    """One training step and its sync."""

    version: int | None
    loss: float
    bytes_sent: int
    seconds: float
    k3_stale: float  # The new trainer against the engine's previous version.
    k3: float


@dataclass(frozen=True)
class Failure:
    """What a sync of broken weights said, and what it left."""

    error: str
    version: int | None
    rolled_back: bool


class Demo:
    """Teaches a model a new answer, and keeps a quantized engine up with it."""

    def __init__(self, model: str, recipe: "qrefit.Recipe") -> None:
        disable_progress_bar()
        checkpoint = Checkpoint(model)
        if checkpoint.config.get("quantization_config"):
            raise qrefit.QrefitError(f"{model} is quantized already. The demo trains a full-precision checkpoint.")
        self._engine = qrefit.EmbeddedEngine(checkpoint.folder, recipe)
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder)
            if not self._tokenizer.encode(STORY, add_special_tokens=False):
                raise ValueError("its vocabulary is empty")
            self._lessons = [(self._prompt(question), self._reply(answer)) for question, answer in LESSONS.items()]
            size = len(self._engine._model.get_input_embeddings().weight)
            if max(max(prompt + reply) for prompt, reply in self._lessons) >= size:
                raise ValueError(f"it has tokens beyond the model's {size}")
        except (OSError, ValueError) as error:
            raise qrefit.QrefitError(f"{model} has no usable tokenizer ({error}). Save its own there.") from error
        torch.manual_seed(0)
        self._trainer = type(self._engine._model).from_pretrained(checkpoint.folder, dtype=torch.float32)
        # Adam's state would double the memory that a larger --model needs.
        self._optimizer = torch.optim.Adafactor(self._trainer.parameters(), lr=1e-3)
        self._link = qrefit.connect(self._engine)
        self._sample()

    def __enter__(self) -> "Demo":
        return self

    def __exit__(self, *error: Any) -> None:
        self._link.close()

    def answer(self) -> str:
        """The engine's greedy answer to `QUESTION`."""
        prompt = self._prompt(QUESTION)
        tokens = self._engine.generate([prompt], max_new_tokens=ANSWER_TOKENS, do_sample=False)
        return self._tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)

    def step(self) -> Step:
        """Trains once and syncs."""
        loss = self._train()
        stale = self._mismatch()
        report = self._link.sync(self._trainer)
        self._sample()
        return Step(report.version, loss, report.bytes_sent, report.seconds, stale, self._mismatch())

    def fail(self) -> Failure:
        """Trains once more, and syncs with a NaN so late in the model that earlier layers are already rewritten."""
        self._train()
        before = self._fingerprint()
        entries = self._engine._manifest.entries
        sources = self._engine._manifest.sources
        sent = [
            parameter
            for name, parameter in self._trainer.named_parameters()
            if any(not entries[piece.entry].frozen for piece in sources[name].pieces)
        ]
        next((p for p in reversed(sent) if p.ndim > 1), sent[-1]).detach().view(-1)[0] = math.nan
        try:
            self._link.sync(self._trainer)
        except qrefit.SyncError as error:
            return Failure(str(error), self._engine.version, self._fingerprint() == before)
        raise AssertionError("A sync accepted NaN.")

    def _prompt(self, question: str) -> list[int]:
        if self._tokenizer.chat_template is None:
            return self._tokenizer.encode(f"Question: {question}\nAnswer:\n")
        messages = [{"role": "user", "content": question}]
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def _reply(self, answer: str) -> list[int]:
        return self._tokenizer.encode(answer + (self._tokenizer.eos_token or ""), add_special_tokens=False)

    def _train(self) -> float:
        total = 0.0
        for prompt, reply in self._lessons:
            labels = torch.tensor([[-100] * len(prompt) + reply])
            loss = self._trainer(torch.tensor([prompt + reply]), labels=labels, use_cache=False).loss / len(LESSONS)
            loss.backward()
            total += loss.item()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total

    def _sample(self) -> None:
        """Samples from the engine's own distribution, as k3 assumes: nothing cut off, and no early stop."""
        prompt = [self._tokenizer.encode(STORY)] * SAMPLES
        plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0, "eos_token_id": None}
        self._tokens = self._engine.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=True, **plain).cpu()
        self._rollout = self._engine.logprobs(self._tokens)[:, -NEW_TOKENS:]

    @torch.no_grad()
    def _mismatch(self) -> float:
        logprobs = self._trainer(self._tokens, use_cache=False).logits[:, -NEW_TOKENS - 1 : -1].log_softmax(-1)
        return qrefit.k3(logprobs.gather(-1, self._tokens[:, -NEW_TOKENS:, None])[..., 0], self._rollout)

    def _fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for tensor in self._engine.live_tensors().values():
            digest.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data)
        return digest.hexdigest()
