"""Finds a model's `config.json` and safetensors headers, in a folder or on the hub, without reading weights."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qrefit._errors import RecipeError
from qrefit._folders import read_json, weight_files
from qrefit._manifest.config_checks import check_config
from qrefit._manifest.inventory import Shapes, block_scales

MODELOPT_FILE = "hf_quant_config.json"
SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def model_config(model: Any, revision: str | None = None) -> dict[str, Any]:
    """The `config.json` of a hub id, a folder, a transformers configuration or a transformers model.

    Only a hub id has a `revision`. Engines, too, ignore that of a folder.
    """
    config = _read_config(model, revision)
    check_config(config)
    return config


def _read_config(model: Any, revision: str | None) -> dict[str, Any]:
    if isinstance(model, str | os.PathLike):
        file = _config_file(os.fspath(model), revision)
        stated = read_json(file, RecipeError)
        if not quantization_of(stated) and not os.path.exists(os.path.expanduser(model)):
            _fetch_modelopt_file(os.fspath(model), file.parent.name)
        return with_modelopt_file(stated, file.parent)
    if isinstance(model, Mapping):
        try:
            return json.loads(json.dumps(dict(model), default=lambda value: str(value).removeprefix("torch.")))
        except (TypeError, ValueError, RecursionError) as error:
            raise RecipeError(f"The configuration is not JSON ({error}). Give the contents of config.json.") from None
    config = getattr(model, "config", None) if isinstance(model, nn.Module) else model
    if config is None or not hasattr(config, "to_json_string"):
        raise RecipeError(
            f"A {type(model).__name__} does not say which model it is. "
            "Give a hub id, a folder, or a transformers model or configuration."
        )
    settings = json.loads(config.to_json_string())
    if isinstance(model, nn.Module):
        settings["architectures"] = [model_class(model).__name__]
        # Casting a model leaves its configuration as it was.
        dtype = next((weight.dtype for weight in model.parameters() if weight.ndim > 1), None)
        if dtype in (torch.float16, torch.bfloat16):
            settings["dtype"] = str(dtype).removeprefix("torch.")
    return settings


def with_modelopt_file(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """ModelOpt may state a checkpoint's format only in a file beside `config.json`."""
    if quantization_of(config) or not (folder / MODELOPT_FILE).is_file():
        return config
    stated = read_json(folder / MODELOPT_FILE, RecipeError)
    settings = stated.get("quantization", stated)
    if isinstance(settings, Mapping) and not settings.get("quant_algo"):  # It concerns only the KV cache.
        return config
    return config | {"quantization_config": {"quant_method": "modelopt"} | stated}


def _fetch_modelopt_file(model: str, commit: str) -> None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    if try_to_load_from_cache(model, MODELOPT_FILE, revision=commit) is None:  # The cache also notes what is absent.
        try:
            hf_hub_download(model, MODELOPT_FILE, revision=commit)
        except EntryNotFoundError:
            pass
        except Exception as error:
            raise RecipeError(
                f"The hub did not say whether {model} has {MODELOPT_FILE} ({type(error).__name__}). Try again."
            ) from error


def model_class(model: nn.Module) -> type:
    """The model's class, before FSDP made a subclass of it."""
    return next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))


def _config_file(model: str, revision: str | None) -> Path:
    path = Path(model).expanduser()
    if os.path.isdir(path):
        if not (path / "config.json").is_file():
            raise RecipeError(f"{model} has no config.json. Give the folder of a transformers checkpoint.")
        return path / "config.json"
    if os.path.isfile(path):
        if path.suffix.lower() != ".json":
            raise RecipeError(f"{model} is a file. Give the folder that holds the model's config.json.")
        return path
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise RecipeError(f"There is no folder {model!r}, and it is no hub id. Check the path.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:
        what = "it" if revision is None else f"its revision {revision!r}"
        raise RecipeError(
            f"There is no folder {model!r}, and the hub gave no config.json for {what} ({type(error).__name__}). "
            "Check the name, the network and your access to the model."
        ) from error


def checkpoint_shapes(model: str | os.PathLike[str], revision: str | None = None) -> Shapes:
    """The shape and dtype of each tensor, from the headers of the safetensors files. Empty if there are none."""
    files = weight_files(_config_file(os.fspath(model), revision).parent, RecipeError)
    if not os.path.exists(os.path.expanduser(model)) and not (files and all(file.is_file() for file in files)):
        return _hub_shapes(os.fspath(model), revision)
    return _file_shapes(files)


def quantization_of(config: Mapping[str, Any]) -> Any:
    """A configuration's `quantization_config`, in any of the places where checkpoints keep it."""
    text = config.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, Mapping) else None
    found = config.get("quantization_config") or nested or config.get("compression_config")
    if isinstance(found, Mapping) and config.get("expert_dtype"):  # DeepSeek-V4 states this one level up.
        return {**found, "expert_dtype": config["expert_dtype"]}
    if isinstance(found, Mapping) and found.get("quant_method") == "mxfp4":  # Its spelling depends on the model.
        return {**found, "model_type": config.get("model_type")}
    return found


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """The configuration of the same model in full precision."""
    plain = {key: value for key, value in config.items() if key not in ("quantization_config", "compression_config")}
    text = plain.get("text_config")
    return plain | {"text_config": without_quantization(text)} if isinstance(text, Mapping) else plain


def stored_quantized(model: Any, config: Mapping[str, Any], format: str | None) -> frozenset[str]:
    """The dense weights that a folder holds quantized, which its `quantization_config` does not always tell.

    Block FP8 does not count if the dense layers are to have another `format`, since it is widened first.
    """
    if not isinstance(model, str | os.PathLike) or not os.path.isdir(os.path.expanduser(model)):
        return frozenset()
    if not quantization_of(config):
        return frozenset()
    files = weight_files(Path(model).expanduser(), RecipeError)
    shapes = _file_shapes([file for file in files if file.is_file()], skipped=".experts.")
    if format not in (None, "fp8") and block_scales(shapes):
        return frozenset()
    narrow = (name.removesuffix("_packed") for name, (_, dtype) in shapes.items() if dtype.itemsize == 1)
    return frozenset(name for name in narrow if name.endswith(".weight"))


def _file_shapes(files: Iterable[Path], skipped: str | None = None) -> Shapes:
    from safetensors import SafetensorError, safe_open

    shapes = {}
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    if skipped is None or skipped not in name:
                        header = tensors.get_slice(name)
                        shapes[name] = (header.get_shape(), SAFETENSORS_DTYPES[header.get_dtype()])
        except (OSError, SafetensorError, KeyError) as error:
            raise RecipeError(f"{file} cannot be read: {error}. Download it again.") from None
    return shapes


def _hub_shapes(model: str, revision: str | None) -> Shapes:
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(model, revision=revision).files_metadata.values()
        return {name: (t.shape, SAFETENSORS_DTYPES[t.dtype]) for file in files for name, t in file.tensors.items()}
    except Exception as error:
        raise RecipeError(
            f"The hub gave no safetensors headers for {model} ({type(error).__name__}). "
            "Download the model, and give its folder."
        ) from error
