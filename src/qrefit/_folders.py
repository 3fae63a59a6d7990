"""The files of a transformers checkpoint."""

import json
from pathlib import Path
from typing import Any

from qrefit._errors import QrefitError

INDEX = "model.safetensors.index.json"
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
