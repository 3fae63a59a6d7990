import pytest
from transformers import AutoTokenizer

from qrefit._mismatch.encoding import encode, stop_tokens
from qrefit._mismatch.prompts import Prompt
from qrefit._weights import Checkpoint


@pytest.mark.pretrained
def test_text_becomes_a_users_message_unless_raw():
    checkpoint = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    decode = AutoTokenizer.from_pretrained(checkpoint.folder).decode
    prompts = [Prompt("Why?", "text"), Prompt([{"role": "user", "content": "Why?"}], "chat")]
    text, chat = encode(checkpoint, prompts, 8, raw=False)
    assert text == chat and decode(text).endswith("user\nWhy?<|im_end|>\n<|im_start|>assistant\n")
    assert list(map(decode, encode(checkpoint, prompts, 8, raw=True))) == ["Why?", decode(chat)]
    assert decode(stop_tokens(checkpoint)) == "<|im_end|>"
