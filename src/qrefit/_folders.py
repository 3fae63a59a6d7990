"""The files of a transformers checkpoint."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qrefit._errors import QrefitError

INDEX = "model.safetensors.index.json"
TEMPLATES = "additional_chat_templates"
# Configuration, tokenizer and licence.
COMPANIONS = ["*.json", "*.jinja", "*.model", "tokenizer.model.*", "*.tiktoken", "*.bpe", "merges.txt", "vocab.txt"]
COMPANIONS += ["LICENSE*", "NOTICE*", "COPYING*", "USE_POLICY*"]
# The largest models' indexes take some tens of MB.
_MAX_JSON_BYTES = 256 << 20


def read_json(file: Path, error: type[QrefitError] = QrefitError) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            raw = stream.read(_MAX_JSON_BYTES + 1)
        if len(raw) > _MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_JSON_BYTES >> 20} MiB")
        content = json.loads(raw)
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as cause:
        raise error(f"Cannot read {file} ({cause}). Save or download the model again.") from None
    return content


def weight_files(folder: Path, error: type[QrefitError] = QrefitError) -> list[Path]:
    """The safetensors files, if there are any. Those that an index names need not exist."""
    # transformers, too, prefers the single file to an index left by an earlier save.
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if not (index := folder / INDEX).is_file():
        return sorted(file for file in folder.iterdir() if file.suffix.lower() == ".safetensors")
    shards = read_json(index, error).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise error(f"{index} has no weight_map from names to files. Save or download the model again.")
    return [folder / shard for shard in sorted(set(shards.values()))]


def pinned(model: str | os.PathLike[str]) -> str:
    """The folder that a path leads to now, if it goes through a link such as `latest`, which may move. Else `model`."""
    path = os.path.expanduser(model)
    real = os.path.realpath(path)
    return real if os.path.isdir(path) and real != os.path.abspath(path) else path


class Snapshot:
    """What a folder's files were when it was made. A reader that finds them the same afterwards read one checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamps = {file: _stamp(file) for file in [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]}
        self._stamps |= {file: _stamp(file) for file in weight_files(folder) if file not in self._stamps}

    def check(self, files: Iterable[Path]) -> None:
        """Raises if one of these was replaced, written, removed or added."""
        for file in files:
            if _stamp(file) != self._stamps.get(file):
                raise QrefitError(
                    f"{file} changed while {self._folder} was being read, so the result could mix two checkpoints. "
                    "Write each checkpoint to a new folder, and keep it until it has been read."
                )

    def check_weights(self) -> None:
        """`check` for the weights and the configuration. A trainer may write logs and optimizer state beside them."""
        weights = [file for file in self._stamps if file.suffix.lower() == ".safetensors"]
        self.check([*weights, self._folder / INDEX, self._folder / "config.json"])


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        found = file.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
