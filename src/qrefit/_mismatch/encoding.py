"""From prompts to what the engines are asked for."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from transformers import AutoTokenizer

from qrefit._errors import QrefitError
from qrefit._mismatch.prompts import Prompt
from qrefit._weights import Checkpoint


def text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The language model's settings, which a multimodal model nests."""
    return checkpoint.config | (checkpoint.config.get("text_config") or {})


def stop_tokens(checkpoint: Checkpoint) -> list[int]:
    """The tokens that end a rollout."""
    stated = (settings.get("eos_token_id") for settings in (text_config(checkpoint), checkpoint.generation_config))
    return sorted({token for each in stated for token in ([each] if isinstance(each, int) else each or ())})


def encode(checkpoint: Checkpoint, prompts: Sequence[Prompt], max_tokens: int, *, raw: bool) -> list[list[int]]:
    """Text becomes a user's message where there is a chat template, unless `raw`. Token ids need no tokenizer."""
    config = text_config(checkpoint)

    @cache
    def tokenizer() -> Any:
        try:
            loaded = AutoTokenizer.from_pretrained(checkpoint.folder)
            if not loaded.encode("a b", add_special_tokens=False):
                raise ValueError("its vocabulary is empty")
        except Exception as error:  # Each kind of tokenizer has its own ways to fail on a damaged file.
            raise QrefitError(
                f"{checkpoint.folder} has no usable tokenizer ({str(error)[:200]}). Save its own there, or give "
                "--prompts as JSON Lines with `input_ids`."
            ) from error
        return loaded

    encoded = []
    for prompt in prompts:
        content: Any = prompt.content
        tokens = content if isinstance(content[0], int) else _tokenize(tokenizer(), prompt, raw)
        if not tokens or not 0 <= min(tokens) <= max(tokens) < config["vocab_size"]:
            raise QrefitError(
                f"{prompt.where} has no tokens, or some outside the model's 0 to {config['vocab_size'] - 1}. "
                "Use the model's own tokenizer."
            )
        if (context := config.get("max_position_embeddings")) and len(tokens) + max_tokens > context:
            raise QrefitError(
                f"{prompt.where} has {len(tokens)} tokens, and {max_tokens} more would pass the model's {context}. "
                "Shorten it, or lower --max-tokens."
            )
        encoded.append(tokens)
    return encoded


def _tokenize(tokenizer: Any, prompt: Prompt, raw: bool) -> list[int]:
    content: Any = prompt.content
    try:
        if isinstance(content, str):
            if raw or tokenizer.chat_template is None:
                return tokenizer.encode(content)
            content = [{"role": "user", "content": content}]
        return tokenizer.apply_chat_template(content, add_generation_prompt=True, return_dict=False)
    except Exception as error:  # A chat template is the checkpoint's own program, and may raise anything.
        raise QrefitError(f"{prompt.where} cannot be tokenized ({str(error)[:200]}). Give it as plain text.") from error
