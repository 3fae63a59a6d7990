"""A safetensors checkpoint as a lazy mapping."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from qrefit._errors import QrefitError
from qrefit._folders import COMPANIONS, Snapshot, read_json, weight_files
from qrefit._manifest.inventory import Shapes
from qrefit._manifest.locate import SAFETENSORS_DTYPES, with_modelopt_file


class _Place(NamedTuple):
    file: Path
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Checkpoint(Mapping[str, torch.Tensor]):
    """The tensors of a folder or a hub model, in layer order. Each is read when it is asked for.

    It stays with the folder that `model` led to at first, and raises if that folder's files change. Tensors are read
    and not mapped: a mapped one would change with its file, and crash the process if the file were cut short.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.folder = Path(os.path.realpath(_folder(model, revision)))
        try:
            self.snapshot = Snapshot(self.folder)
            shards = weight_files(self.folder)
        except OSError as error:
            raise QrefitError(f"Cannot read {self.folder} ({error}). Keep it until it has been read.") from error
        if not shards:
            raise QrefitError(f"{self.folder} holds no .safetensors weights. Save the model with save_pretrained().")
        places: dict[str, _Place] = {}
        for file in shards:
            with self._reading(file):
                header = _header(file)
            for name, place in header.items():
                if places.setdefault(name, place) is not place:
                    raise QrefitError(f"{name} is in both {places[name].file} and {file}. Remove the stale file.")
        self._places = {name: places[name] for name in sorted(places, key=_layer_order)}

    @classmethod
    def on_disk(cls, model: str | os.PathLike[str]) -> "Checkpoint | None":
        """The checkpoint, if `model` is a folder that has all its weights."""
        folder = Path(os.path.expanduser(model))
        files = weight_files(folder) if folder.is_dir() else []
        return cls(folder) if files and all(file.is_file() for file in files) else None

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        return self._read_config()

    def _read_config(self) -> dict[str, Any]:
        with self._reading(file := self.folder / "config.json"):
            return with_modelopt_file(read_json(file), self.folder)

    @property
    def generation_config(self) -> dict[str, Any]:
        """The contents of `generation_config.json`, which a checkpoint need not have."""
        with self._reading(file := self.folder / "generation_config.json"):
            return read_json(file) if file.exists() else {}

    @cached_property
    def shapes(self) -> Shapes:
        return {name: (place.shape, place.dtype) for name, place in self._places.items()}

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._read(name, self._places[name])

    def _read(self, name: str, place: _Place) -> torch.Tensor:
        file, start, shape, dtype = place
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        with self._reading(file), file.open("rb") as stream:
            stream.seek(start)
            if stream.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise OSError(f"it ends within {name}")
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        yield from self._places
        # A writer that was half-way through the files when they were opened has gone on since.
        self.snapshot.check_weights()

    def __len__(self) -> int:
        return len(self._places)

    @contextmanager
    def _reading(self, file: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, ValueError) as error:
            raise QrefitError(f"Cannot read {file} ({error}). Save or download the model again.") from error
        finally:
            self.snapshot.check([file])


def _header(file: Path) -> dict[str, _Place]:
    with safe_open(file, framework="pt"), file.open("rb") as stream:  # The library checks it, but hides its offsets.
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(size, file.stat().st_size)))
    header.pop("__metadata__", None)
    places = {}
    for name, each in header.items():
        if each["dtype"] not in SAFETENSORS_DTYPES:
            raise ValueError(f"{name} has the dtype {each['dtype']}, which qrefit does not read")
        start = 8 + size + each["data_offsets"][0]
        places[name] = _Place(file, start, tuple(each["shape"]), SAFETENSORS_DTYPES[each["dtype"]])
    return places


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
