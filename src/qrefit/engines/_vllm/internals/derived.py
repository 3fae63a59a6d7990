"""Modules whose post-load hook derives tensors from other modules' weights. A refit repeats the hook, or is refused."""

import inspect
from typing import Any

from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from qrefit._errors import RecipeError
from qrefit._receiver import Blank

# Hooks that derive nothing from weights, unless their module has the attribute named.
_IDLE = {"Attention": "has_sink", "MMEncoderAttention": "", "MoERunner": "_fse_fuse_gate"}
# Latent attention's, which takes `kv_b_proj` apart into a matrix for keys and one for values.
_LATENT = "MLAAttention"


def _hook_owner(module: nn.Module) -> str | None:
    """The name of the class that defines this module's hook, if it has one."""
    hook = getattr(module, "process_weights_after_loading", None)
    if not callable(hook) or isinstance(module, QuantizeMethodBase):
        return None
    return str(hook.__qualname__).partition(".")[0]


def follow(blank: Blank, vllm_config: Any) -> None:
    """Has each latent attention rebuilt along with the projection that it reads. Raises for any other such hook."""
    names = {module: name for name, module in blank.modules.items()}
    for name, module in blank.modules.items():
        owner = _hook_owner(module)
        if owner == _LATENT:
            if vllm_config.parallel_config.decode_context_parallel_size > 1:
                raise RecipeError(
                    "qrefit cannot refit latent attention with --decode-context-parallel-size: its ranks may keep "
                    "copies of each other's weights. Leave it out."
                )
            blank.seeds[name] = list(dict.fromkeys(blank.seeds[name] + blank.seeds[names[module.kv_b_proj]]))
        elif owner is not None and (owner not in _IDLE or getattr(module, _IDLE[owner], False)):
            raise RecipeError(
                f"vLLM derives tensors from other layers' weights in {name or 'this model'} "
                f"({owner}.process_weights_after_loading), which qrefit cannot repeat. Serve this model with SGLang."
            )


def repeat(module: Any, dtype: Any) -> None:
    """Runs the module's hook, if it is one that `follow` has accepted. vLLM builds `kv_b_proj` first."""
    if _hook_owner(module) == _LATENT:
        hook = module.process_weights_after_loading
        hook(*([dtype] if inspect.signature(hook).parameters else []))
