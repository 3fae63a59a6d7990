"""The folder that `save` writes: it appears whole or not at all, and replaces only what `save` wrote before."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open

from qrefit._errors import QrefitError
from qrefit._export.partial import LOCK, clear_leftovers, partial_folder, previous_of

_OWN_FILES = "qrefit_files"


def ownership(files: Iterable[str]) -> dict[str, str]:
    """Safetensors metadata by which a later `save` knows which files of the folder it may replace."""
    return {_OWN_FILES: json.dumps(sorted(files))}


def checked_destination(folder: str | os.PathLike[str], source: Path | None) -> Path:
    """The folder's real path, if saving there can lose nothing but an earlier save."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise QrefitError(f"The folder to save to is {folder!r:.60}. Give a path.")
    path = Path(os.path.realpath(os.path.expanduser(folder)))
    if not path.exists():
        return path
    if source is not None and source.exists() and path.samefile(source):
        raise QrefitError(f"{folder} is the folder that the model comes from. Save to another one.")
    if not path.is_dir():
        raise QrefitError(f"{folder} is a file. Give a new or empty folder.")
    if os.path.ismount(path) or path.samefile(os.curdir):
        raise QrefitError(f"{folder} is in use as a whole, so it cannot be replaced in one step. Name a folder in it.")
    own = _own_files(path)
    inner = {name.partition("/")[0] for name in own if "/" in name and (path / name).parent.is_dir()}
    held = {*os.listdir(path), *(f"{name}/{each}" for name in inner for each in os.listdir(path / name))}
    if foreign := sorted(held - own - inner - {LOCK}):
        raise QrefitError(f"{folder} holds {foreign[0]}, which qrefit did not write. Give a new or empty folder.")
    config = path / "config.json"
    # transformers does not record the subfolder that it loaded. A quantized one cannot have been the source.
    unquantized = config.exists() and "quantization_config" not in config.read_text(errors="replace")
    if source is not None and unquantized and path.is_relative_to(source.resolve()):
        raise QrefitError(f"{folder} may be the folder that the model comes from. Save to another one.")
    return path


def _own_files(folder: Path) -> set[str]:
    try:
        with safe_open(min(folder.glob("model*.safetensors")), "pt") as shard:
            return set(json.loads(shard.metadata()[_OWN_FILES]))
    except (KeyError, OSError, SafetensorError, TypeError, ValueError):
        return set()


@contextmanager
def whole_or_nothing(folder: Path, nbytes: int) -> Iterator[Path]:
    """A hidden folder beside `folder`, which takes its place if the block ends without an error."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    clear_leftovers(folder)
    if (free := shutil.disk_usage(folder.parent).free) < nbytes:
        raise QrefitError(
            f"The checkpoint takes {nbytes / 1e9:.1f} GB, and {folder.parent} has {free / 1e9:.1f} GB free. Make room."
        )
    with partial_folder(folder) as partial:
        yield partial
        for path in (*partial.rglob("*"), partial):
            _flush(path)
        if folder.exists():
            checked_destination(folder, None)  # Files may have come since the first check.
            shutil.copymode(folder, partial)
            folder.rename(previous_of(partial))
        partial.rename(folder)


def _flush(path: Path) -> None:
    """Without this, a power cut could keep the rename and lose the contents."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
