import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from qrefit._cli import app
from tests.tiny_models import tiny_model


def demo(*arguments):
    return CliRunner().invoke(app, ["demo", *map(str, arguments)])


def save(folder, family):
    """A tiny model, with a tokenizer that has one token for each byte and no chat template."""
    tiny_model(family, vocab_size=320).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_moe"])
def test_a_local_moe(tmp_path, family):
    result = demo("--model", save(tmp_path / "[bold]", family), "--moe", "MXFP4", "--steps", 2)
    assert result.exit_code == 0, result.output
    text = " ".join(result.stdout.split())
    assert "[bold],linear:none,moe:mxfp4" in text.replace(" ", "")  # The line may be wrapped anywhere.
    assert "holds NaN" in text
    assert "at version 2, and its live bytes are unchanged" in text


def test_mistakes_are_one_line(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    for arguments, cause in [
        (["--model", tmp_path], "no usable tokenizer"),
        (["--model", tmp_path / "absent"], "There is no folder"),
        (["--linear", "int3"], "no format"),
        (["--recipe", tmp_path / "absent.yaml"], "absent.yaml"),
    ]:
        result = demo(*arguments)
        (line,) = result.stderr.splitlines()
        assert (result.exit_code, line[:7], cause in line) == (1, "error: ", True), line


@pytest.mark.pretrained
@pytest.mark.sweep  # Minutes on a CPU without BF16. `make test-wheel` runs one step of it.
def test_the_engine_learns_the_answer():
    result = demo("--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert "a running engine" not in report["answer_before"]
    assert "a running engine" in report["answer_after"]
    assert [step["version"] for step in report["steps"]] == [1, 2, 3, 4, 5]
    # MXFP8 costs this model about 0.04, which hides a step's change: either k3 can be the larger.
    for step in report["steps"]:
        assert 0.01 < step["k3"] < 0.15 and 0.01 < step["k3_stale"] < 0.15 and step["k3"] != step["k3_stale"]
    assert (report["failed_sync"]["version"], report["failed_sync"]["rolled_back"]) == (5, True)
