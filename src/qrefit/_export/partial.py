"""The hidden folder in which `save` writes, and what becomes of it if the process is killed.

A writer holds a lock on a file in its folder. The kernel releases it however the writer ends, so a later `save` can
tell a dead writer's folder from that of a live one, even a stopped one.
"""

import os
import re
import secrets
import shutil
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

LOCK = ".qrefit-lock"
# Where a lock proves nothing, a folder must also have lain untouched this long.
_IDLE_SECONDS = 6 * 3600
_NAME = re.compile(r"\.(.*)\.[0-9a-f]{8}\.(partial|previous)", re.DOTALL)
_NAME_LENGTH = 64


def previous_of(partial: Path) -> Path:
    """Where the earlier save waits, between the two renames that replace it."""
    return partial.with_suffix(".previous")


@contextmanager
def partial_folder(folder: Path) -> Iterator[Path]:
    """A new folder beside `folder`. Unless the block has renamed it, it is removed, and the earlier save put back."""
    partial = folder.with_name(f".{folder.name[:_NAME_LENGTH]}.{secrets.token_hex(4)}.partial")
    with _unwinding_on_sigterm():
        try:
            partial.mkdir()
            with open(partial / f"{LOCK}.new", "wb") as lock:
                lock.write(os.fsencode(f"{socket.gethostname()}/{folder.name}"))
                lock.flush()
                # It gets its name only now, or another save could find it unlocked.
                if _try_lock(lock):
                    os.rename(lock.name, partial / LOCK)
                else:
                    os.unlink(lock.name)
                try:
                    yield partial
                    (folder / LOCK).unlink(missing_ok=True)
                finally:
                    _put_back(partial, folder)
        finally:
            _remove(partial, folder)


def clear_leftovers(folder: Path) -> None:
    """Removes what killed saves left beside `folder`, whichever folders they were writing."""
    for path in list(folder.parent.iterdir()):
        if found := _NAME.fullmatch(path.name):
            ours = found[1] == folder.name[:_NAME_LENGTH]
            with suppress(OSError):  # It is another user's, or another save has just cleared it.
                if found[2] == "partial":
                    _clear_if_dead(path, folder if ours else None)
                elif ours and folder.exists() and not path.with_suffix(".partial").exists():
                    shutil.rmtree(path)


def _clear_if_dead(partial: Path, folder: Path | None) -> None:
    """`folder` is given if the name suits it. Only a lock file shows that any other folder is qrefit's."""
    if not (partial / LOCK).exists():
        if folder is not None and _is_idle(partial):
            _put_back(partial, folder)
            _remove(partial, folder)
        return
    with open(partial / LOCK, "r+b") as lock:
        host, _, name = os.fsdecode(lock.read(1024)).partition("/")
        # On some cluster file systems a lock holds only within a host.
        if name and "/" not in name and _try_lock(lock) and (host == socket.gethostname() or _is_idle(partial)):
            _put_back(partial, partial.with_name(name))
            _remove(partial, partial.with_name(name))


def _put_back(partial: Path, folder: Path) -> None:
    if previous_of(partial).exists() and not folder.exists():
        previous_of(partial).rename(folder)


def _remove(partial: Path, folder: Path) -> None:
    if folder.exists():  # Or else the earlier save is the only one.
        shutil.rmtree(previous_of(partial), ignore_errors=True)
    # The lock goes last, so that a folder which is half removed is still known for a dead one.
    for file in partial.glob("*.safetensors"):
        with suppress(OSError):
            file.unlink()
    shutil.rmtree(partial, ignore_errors=True)


def _is_idle(partial: Path) -> bool:
    return max(path.stat().st_mtime for path in (partial, *partial.iterdir())) < time.time() - _IDLE_SECONDS


def _try_lock(file: IO[bytes]) -> bool:
    """False if another process holds the lock, or the file system has none."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM ends the process as ever, but only after the block has cleaned up. A program's own handler stays."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = False

    def unwind(number: int, frame: object) -> None:
        nonlocal received
        received = True
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
