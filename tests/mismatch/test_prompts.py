import codecs
import json

import pytest

from qrefit import QrefitError
from qrefit._mismatch import prompts
from qrefit._mismatch.prompts import read_prompts

TEXTS = ["Où est le café?", "Name a {prime}, [b]please[/b]."]
PLAIN = "\n".join(TEXTS) + "\n"
LINES = "".join(json.dumps({"id": n, "prompt": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [prompt.content for prompt in read_prompts(tmp_path / name)]


@pytest.mark.parametrize("name, text", [("p.txt", PLAIN), ("p.JSONL", LINES), ("p.txt", LINES)])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: ("\n" + text.replace("\n", "  \r\r").replace("prompt", "Prompt")).encode(),
        lambda text: text.replace("\n", "\n\ufeff").encode(),
    ],
)
def test_files_read_alike_however_they_were_saved(tmp_path, name, text, save):
    assert read(tmp_path, name, save(text)) == TEXTS


def test_windows_1252_is_read_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(tmp_path, "p.txt", PLAIN.encode("cp1252")) == TEXTS


def test_a_file_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(QrefitError, match="Save the prompts as UTF-8"):
        read(tmp_path, "p.txt", "これは質問です。".encode("shift_jis"))


def test_every_kind_of_record(tmp_path):
    question = {"role": "user", "content": "Why?"}
    records = ["a\u2028b", {"question": "q", "text": "q and its answer"}, {"input_ids": [4, 5]}, {"prompt": [question]}]
    records.append({"messages": [{"Role": "User", "Content": "Why?"}, {"role": "assistant", "content": "Because."}]})
    expected = ["a\u2028b", "q", [4, 5], [question], [question]]
    assert read(tmp_path, "p.jsonl", "\n".join(json.dumps(r, ensure_ascii=False) for r in records)) == expected
    assert read(tmp_path, "p.json", json.dumps(records, indent=2)) == expected


@pytest.mark.parametrize(
    "data, message",
    [
        (" \n\n", "holds no prompts"),
        ('{"prompt": "a"}\n\n{"prompt": "b', "line 3 is not JSON"),
        ('{"prompt": "a"}\n{"answer": "b"}', "line 2 has no prompt"),
        ('{"prompt": " "}', "no usable prompt"),
        ('{"prompt": 7}', "no usable prompt"),
        ('{"input_ids": []}', "no usable prompt"),
        ("[" * 200_000, "nests too deeply"),
        (b"PAR1\x15\x00\x81", "is not text"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, message):
    with pytest.raises(QrefitError, match=message):
        read(tmp_path, "p.jsonl", data)


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_BYTES", 10)
    with pytest.raises(QrefitError, match="is over"):
        read(tmp_path, "p.txt", PLAIN)


def test_an_instruction_keeps_its_input(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"instruction": "Translate", "input": "hi"}\n{"instruction": "Sing", "input": ""}'
    )
    assert [prompt.content for prompt in read_prompts(tmp_path / "a.jsonl")] == ["Translate\n\nhi", "Sing"]
