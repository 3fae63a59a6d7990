"""The version of SGLang and the GPU that arguments are made for."""

import importlib.metadata
import importlib.util
import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from packaging.version import InvalidVersion, Version

from qrefit._errors import RecipeError

# The releases that the tests have passed on, newest first. Later ones are taken to be like the newest.
TESTED = ("1.0.1", "0.5.23", "0.5.19", "0.5.15", "0.5.12")
BLACKWELL = (10, 0)


@dataclass(frozen=True)
class Target:
    """One version of SGLang on one kind of GPU."""

    version: str
    capability: tuple[int, int] | None  # None on a CPU.
    deep_gemm: bool  # Whether SGLang will have it.

    @property
    def old(self) -> bool:
        """A release of the 0.5 series. What one of them is known to get wrong is avoided in all."""
        return is_old(self.version)

    def since(self, version: str) -> bool:
        return Version(self.version) >= Version(version)

    @property
    def sm(self) -> int:
        """The capability as one number, such as 90, or 0 on a CPU."""
        return 10 * self.capability[0] + self.capability[1] if self.capability else 0

    @property
    def family(self) -> int:
        """9 for Hopper, 10 for data-centre Blackwell, 11 and 12 for its smaller relatives."""
        return self.sm // 10

    def __str__(self) -> str:
        return f"SGLang {self.version} on {f'SM{self.sm}' if self.sm else 'a CPU'}"


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("sglang")
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str | None) -> str:
    given = str(version or installed_version() or TESTED[0])
    try:
        return Version(given).base_version
    except InvalidVersion:
        raise RecipeError(f"version is SGLang's, such as {TESTED[0]!r}, and not {given[:60]!r}.") from None


def is_since(version: str | None, first: str) -> bool:
    return Version(_release(version)) >= Version(first)


def is_old(version: str | None) -> bool:
    return Version(_release(version)).major == 0


def find_target(version: str | None, capability: Any, device: str | None, *, quantized: bool) -> Target:
    """What the caller named, completed from this host. Only a `quantized` engine depends on the GPU."""
    release = _release(version)
    if Version(release) < Version(TESTED[-1]):
        raise RecipeError(f"qrefit cannot refit SGLang {release}. Use SGLang {TESTED[-1]} or later.")
    if release not in TESTED:
        warnings.warn(
            f"qrefit is not tested with SGLang {release}. The engine will not start if it lacks something that qrefit "
            "needs. Run `qrefit selftest` once, and `link.check` after the first sync.",
            stacklevel=3,
        )
    if capability is not None:
        capability = _checked(capability)
    if device == "cpu" or not quantized:
        return Target(release, None, deep_gemm=False)
    if device not in (None, "cuda"):
        raise RecipeError(f"qrefit's formats run on NVIDIA GPUs, not on device={device!r}. Leave out the recipe.")

    deep_gemm = os.environ.get("SGLANG_ENABLE_JIT_DEEPGEMM", "1").lower() not in ("0", "false", "no", "n", "off")
    if capability is None:
        if torch.cuda.is_available():
            capability = _local_capability()
            if deep_gemm and installed_version() and importlib.util.find_spec("deep_gemm") is None:
                warnings.warn("DeepGEMM is not installed, so other kernels are chosen.", stacklevel=3)
                deep_gemm = False
        elif device is None and os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
            return Target(release, None, deep_gemm=False)
        else:
            warnings.warn(
                f"No GPU is visible here, so the arguments are for capability {BLACKWELL}. "
                "Pass the engine's capability=(major, minor), or device='cpu'.",
                stacklevel=3,
            )
            capability = BLACKWELL
    return Target(release, capability, deep_gemm and capability >= (9, 0))


def running_target(device: str) -> Target:
    """Inside an engine's rank. It says nothing of DeepGEMM."""
    capability = torch.cuda.get_device_capability() if device == "cuda" else None
    return Target(_release(None), capability, deep_gemm=False)


def _local_capability() -> tuple[int, int]:
    if torch.version.hip:
        raise RecipeError("qrefit's formats run on NVIDIA GPUs, and this PyTorch is for ROCm. Leave out the recipe.")
    return torch.cuda.get_device_capability()


def _checked(capability: Any) -> tuple[int, int]:
    match capability:
        case (int(major), int(minor)) if major > 0 and 0 <= minor < 10:
            return major, minor
    raise RecipeError(f"capability is a GPU's (major, minor), such as (9, 0) or (10, 0), not {capability!r}.")
