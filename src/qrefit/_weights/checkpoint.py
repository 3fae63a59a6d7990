"""A safetensors checkpoint as a lazy mapping."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from qrefit._errors import QrefitError
from qrefit._folders import COMPANIONS, read_json, weight_files

# Pages of a mapped file count as the process's memory until it is unmapped, so files are opened anew this often.
_MAPPED_BYTES = 64 << 20


class Checkpoint(Mapping[str, torch.Tensor]):
    """The tensors of a folder or a hub model, in layer order. Each is read when it is asked for."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.folder = _folder(model, revision)
        self._open: dict[Path, Any] = {}
        self._mapped = 0
        files: dict[str, Path] = {}
        if not (shards := weight_files(self.folder)):
            raise QrefitError(f"{self.folder} holds no .safetensors weights. Save the model with save_pretrained().")
        for file in shards:
            for name in self._reader(file).keys():  # noqa: SIM118 (a reader is not iterable)
                if files.setdefault(name, file) != file:
                    raise QrefitError(f"{name} is in both {files[name]} and {file}. Remove the file that is stale.")
        self._open.clear()
        self._files = {name: files[name] for name in sorted(files, key=_layer_order)}

    @classmethod
    def on_disk(cls, model: str | os.PathLike[str]) -> "Checkpoint | None":
        """The checkpoint, if `model` is a folder that has all its weights."""
        folder = Path(os.path.expanduser(model))
        files = weight_files(folder) if folder.is_dir() else []
        return cls(folder) if files and all(file.is_file() for file in files) else None

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        return read_json(self.folder / "config.json")

    @property
    def generation_config(self) -> dict[str, Any]:
        """The contents of `generation_config.json`, which a checkpoint need not have."""
        file = self.folder / "generation_config.json"
        return read_json(file) if file.exists() else {}

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = self._reader(self._files[name]).get_tensor(name)
        self._mapped += tensor.nbytes
        if self._mapped > _MAPPED_BYTES:
            self._open.clear()
            self._mapped = 0
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def _reader(self, file: Path) -> Any:
        if file not in self._open:
            try:
                self._open[file] = safe_open(file, framework="pt")
            except (OSError, SafetensorError) as error:
                raise QrefitError(f"Cannot read {file} ({error}). Save or download the model again.") from error
        return self._open[file]


def _layer_order(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def _folder(model: str | os.PathLike[str], revision: str | None) -> Path:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise QrefitError(f"The model must be a folder or a hub id such as 'Qwen/Qwen3-0.6B', not {model!r:.60}.")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise QrefitError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise QrefitError(f"There is no folder {model}. Give a checkpoint's folder, or a hub id.")

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=["model*.safetensors", *COMPANIONS]))
    except Exception as error:  # The hub's errors derive from those of whichever HTTP library it uses.
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        raise QrefitError(
            f"{model} is not a folder, and the model hub did not provide it ({reason}). Check the name and the network."
        ) from error
