"""From a kernel's text to machine code for this processor, compiled once and kept on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

TRIPLE = llvm.get_process_triple()
PROCESSOR = llvm.get_host_cpu_name()
try:
    FEATURES = llvm.get_host_cpu_features().flatten()
except RuntimeError:  # LLVM cannot list them on every platform. The processor's name implies them there.
    FEATURES = ""
if TRIPLE.startswith("x86") and "+f16c" not in FEATURES:
    # LLVM would convert float16 through a runtime library that is not there.
    raise ImportError("this processor has no F16C instructions")

DIGEST_BYTES = 32


def cache_folder() -> Path:
    if folder := os.environ.get("QREFIT_CACHE"):
        return Path(folder, "kernels")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qrefit", "kernels")


def load(text: str, arguments: int) -> Callable[..., None]:
    """The module's function `kernel`, which takes so many int64 arguments. Calling it releases the GIL."""
    key = hashlib.sha256(f"{llvm.llvm_version_info} {TRIPLE} {PROCESSOR} {FEATURES} {text}".encode()).hexdigest()
    path = cache_folder() / f"{key}.bin"
    code = _read(path)
    if code is None:
        code = _compile(text)
        _write(path, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(engine.get_function_address("kernel"))
    function.owners = (engine, code)
    return function


def _machine() -> llvm.TargetMachine:
    return llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=PROCESSOR, features=FEATURES, opt=3, jit=True)


def _compile(text: str) -> bytes:
    machine, module = _machine(), llvm.parse_assembly(text)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    module.verify()
    return machine.emit_object(module)


def _read(path: Path) -> bytes | None:
    """A cached kernel, unless it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(hashlib.sha256(code).digest() + code)
            os.replace(draft, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
    except OSError as error:
        _warn_once(path.parent, error.strerror)


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    warnings.warn(
        f"qrefit cannot keep its CPU kernels in {folder} ({reason}), so it compiles them at every start. "
        "Set QREFIT_CACHE to a folder that it can write to.",
        stacklevel=2,
    )
