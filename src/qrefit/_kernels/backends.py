"""Which kernels serve a device."""

from typing import Any

import torch

from qrefit._kernels import plain


def backend_for(device: torch.device, *dtypes: torch.dtype) -> Any:
    return plain
