import json

import pytest
import torch
from safetensors.torch import save_file

from qrefit import QrefitError
from qrefit._weights import Checkpoint, named_tensors

NAMES = ["model.layers.2.a", "model.layers.2.b", "model.layers.10.a", "model.norm"]


@pytest.fixture
def folder(tmp_path):
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(NAMES)}
    for file in set(files.values()):
        save_file({n: torch.full((3,), NAMES.index(n)) for n in files if files[n] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"model_type": "llama"\r\n}\r\n')
    return tmp_path


def test_shards_read_as_one_mapping_in_layer_order(folder):
    save_file({"stale": torch.ones(1)}, folder / "other.safetensors")
    weights = Checkpoint(folder)
    held = list(named_tensors(weights).items)
    assert [(name, tensor.tolist()) for name, tensor in held] == [(n, [i] * 3) for i, n in enumerate(NAMES)]
    assert weights.config == {"model_type": "llama"}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("part-1.safetensors", None, "Cannot read .*part-1"),
        ("part-1.safetensors", b"version https://git-lfs", "Cannot read .*part-1"),
        ("model.safetensors.index.json", b"{}", "no weight_map"),
        ("config.json", None, "Cannot read .*config.json"),
        ("config.json", b"[" * 100_000, "Cannot read .*config.json"),
    ],
    ids=range(5),
)
def test_a_damaged_file_is_named(folder, file, content, message):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_bytes(content)
    with pytest.raises(QrefitError, match=message):
        _ = Checkpoint(folder).config


def test_a_tensor_in_two_files_is_refused(folder):
    (folder / "model.safetensors.index.json").unlink()
    save_file({"model.norm": torch.ones(1)}, folder / "old.safetensors")
    with pytest.raises(QrefitError, match=r"model\.norm is in both"):
        Checkpoint(folder)


def test_what_is_no_checkpoint_is_named(folder):
    (folder / "empty").mkdir()
    cases = {folder / "empty": "no .safetensors", folder / "config.json": "is a file", "./a/b": "no folder", 3: "not 3"}
    for model, message in cases.items():
        with pytest.raises(QrefitError, match=message):
            Checkpoint(model)
