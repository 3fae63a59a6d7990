"""Finds the operations in which SGLang and the trainer part, for a Qwen3-MoE.

SGLang's `--forward-hooks` record what goes into and comes out of each operation during one prefill. The trainer's
module then gets the engine's own input, so that no earlier difference is carried along.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

TOKENS = 197  # Only a prefill of this length is recorded.
OPERATIONS = ("self_attn.qkv_proj", "self_attn.o_proj", "self_attn", "mlp.gate", "mlp")


def hook_flag(folder: Path, layers: int) -> str:
    """The value of `--forward-hooks`. The server must have this folder on its PYTHONPATH."""
    names = [f"model.layers.{layer}.{operation}" for layer in range(layers) for operation in OPERATIONS]
    factory = f"{Path(__file__).stem}:recorder"
    return json.dumps(
        [{"target_modules": [name], "hook_factory": factory, "config": {"file": str(folder / name)}} for name in names]
    )


def recorder(config: dict[str, str]) -> Any:
    """SGLang offers only a hook that runs afterwards, when a kernel may have overwritten its input. So that one
    installs another, and the first request records nothing."""
    inputs: list[torch.Tensor | None] = []

    def before(_: Any, args: Any, kwargs: Any) -> None:
        x = kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]
        inputs[0] = x.to("cpu", copy=True) if isinstance(x, torch.Tensor) and len(x) == TOKENS else None

    def after(module: torch.nn.Module, _: Any, output: Any) -> None:
        if not inputs:
            inputs.append(None)
            module.register_forward_pre_hook(before, with_kwargs=True)
        elif inputs[0] is not None:
            y = output[0] if isinstance(output, tuple) else output
            save_file({"input": inputs[0].contiguous(), "output": y.cpu().contiguous()}, config["file"])

    return after


@torch.no_grad()
def differences(model: Any, folder: Path) -> dict[str, list[float]]:
    """For each operation and layer: the norm of a token's difference over that of its output, the median of tokens.

    The median leaves out the few tokens that the two sides route differently.
    """
    found = defaultdict(list)
    for index, layer in enumerate(model.model.layers):
        for operation in OPERATIONS:
            file = folder / f"model.layers.{index}.{operation}"
            if file.exists():
                recorded = load_file(file, device=str(model.device))
                ours, theirs = (
                    _run(model, layer, operation, recorded["input"][None]).float(),
                    recorded["output"].float(),
                )
                found[operation].append(((ours[0] - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median().item())
    return dict(found)


def _run(model: Any, layer: Any, operation: str, x: torch.Tensor) -> torch.Tensor:
    attention = layer.self_attn
    if operation == "self_attn.qkv_proj":
        return torch.cat([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)], -1)
    if operation == "self_attn":
        return attention(x, model.model.rotary_emb(x, torch.arange(TOKENS, device=x.device)[None]), None)[0]
    if operation == "mlp.gate":
        return layer.mlp.gate(x)[0][None]
    return layer.get_submodule(operation)(x)
