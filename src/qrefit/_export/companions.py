"""The files of a checkpoint besides its weights: configurations, the tokenizer, the licence."""

import copy
import fnmatch
import json
import os
import warnings
from pathlib import Path
from typing import Any

from qrefit._folders import COMPANIONS, TEMPLATES, pinned
from qrefit._manifest import Manifest
from qrefit._manifest.architecture import compute_dtype

_CARRIED = [*COMPANIONS, "*.txt", "*.py"]
_STALE = ["*.index.json", "config.json", "adapter_config.json", "hf_quant_config.json", "trainer_state.json", ".*"]


def origin_of(model: Any) -> Path | None:
    """The folder that a transformers model was loaded from, which has its tokenizer."""
    name = os.path.expanduser(model.config.name_or_path)
    if not name:
        return None
    origin = Path(pinned(name)) if os.path.isdir(name) else _snapshot(name, getattr(model.config, "_commit_hash", None))
    if origin is not None and not (origin / "config.json").exists():
        warnings.warn(
            f"The model seems to come from a subfolder of {name}, which transformers does not record, so the "
            "checkpoint may get no tokenizer. Add it with tokenizer.save_pretrained().",
            stacklevel=4,
        )
    return origin


def _snapshot(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=_CARRIED))
    except Exception as error:  # The hub's errors derive from those of whichever HTTP library it uses.
        warnings.warn(
            f"The checkpoint gets no tokenizer: {name}, where the model came from, is out of reach "
            f"({type(error).__name__}). Add it with tokenizer.save_pretrained().",
            stacklevel=5,
        )
        return None
    if revision is None and len(list(folder.parent.iterdir())) > 1:
        warnings.warn(
            f"The checkpoint gets the tokenizer of {name}'s main branch, since this transformers does not record "
            "which revision it loaded. For another revision's, use tokenizer.save_pretrained().",
            stacklevel=5,
        )
    return folder


def companion_files(
    manifest: Manifest, quantization: dict[str, Any] | None, origin: Path | None, model: Any
) -> dict[str, Path | str]:
    """By name, a file to copy or the text to write. `config.json` comes last, since nothing loads without it."""
    files: dict[str, Path | str] = {}
    if origin is not None:
        for path in sorted([*origin.iterdir(), *origin.glob(f"{TEMPLATES}/*.jinja")]):
            if path.is_file() and _matches(path.name, _CARRIED) and not _matches(path.name, _STALE):
                files[path.relative_to(origin).as_posix()] = path
    if getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    if quantization and quantization["quant_method"] == "modelopt":
        settings = {key: quantization[key] for key in ("quant_algo", "group_size")}
        settings |= {"kv_cache_quant_algo": None, "exclude_modules": quantization["ignore"]}
        files["hf_quant_config.json"] = _text({"quantization": settings})
    return files | {"config.json": _text(_config(manifest, quantization))}


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def _config(manifest: Manifest, quantization: dict[str, Any] | None) -> dict[str, Any]:
    config = copy.deepcopy(manifest.config or {})
    dtype = str(compute_dtype(config)).removeprefix("torch.")
    config.pop("_name_or_path", None)
    config.setdefault("dtype", dtype)
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section |= {key: dtype for key in ("dtype", "torch_dtype") if key in section}
    return config | {"quantization_config": quantization} if quantization else config


def _text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2) + "\n"
