"""What lets SGLang's own loaders load scales that they would otherwise lose."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from qrefit.engines.sglang._plugin import internals


def clear_global_scales(model: nn.Module) -> None:
    """A fused layer has a slot for each projection's NVFP4 scales, and uses the largest.

    Where the checkpoint is fused too, as Phi-3's is, 0.5.12 fills the first slot and leaves the others uninitialized.
    """
    for name, parameter in model.named_parameters():
        if name.endswith((".weight_scale_2", ".input_scale")):
            parameter.data.zero_()


@contextmanager
def scale_aliases(model: nn.Module) -> Iterator[None]:
    """Lets block scales answer to `weight_scale` under a loader that renames them so, and would then drop them.

    No spelling in the checkpoint gets past that renaming.
    """
    renaming = filter(internals.renames_block_scales, model.modules())
    holders = []
    for module in {module: None for language_model in renaming for module in language_model.modules()}:
        scale = module._parameters.get("weight_scale_inv")
        if scale is not None and not hasattr(module, "weight_scale"):
            # A second object on the same storage, since `named_parameters` lists each object once.
            twin = torch.Tensor._make_subclass(type(scale), scale.data)
            vars(twin).update(vars(scale))
            module._parameters["weight_scale"] = twin
            holders.append(module._parameters)
    try:
        yield
    finally:
        for parameters in holders:
            del parameters["weight_scale"]
