"""What QAT adds to a training step through decoder layers shaped as Qwen3-30B-A3B's.

python benchmarks/qat_step.py [--sequences 2] [--checkpointing] [--compile] [--no-torchao] [--tiny]

A step is a forward pass, a backward pass and fused AdamW in BF16. An output head, float32 optimizer state or
communication would each make QAT's share smaller.
"""

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
import transformers
from transformers.integrations.moe import grouped_mm_experts_forward

import qrefit

TOKENS = 8192
QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
TINY = QWEN3_30B_A3B | {"hidden_size": 128, "num_attention_heads": 4, "num_experts": 8, "moe_intermediate_size": 128}

Variant = Callable[[torch.nn.Module], AbstractContextManager]


@contextmanager
def with_qrefit(recipe: qrefit.Recipe, model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    qrefit.enable_qat(model, recipe)
    yield model
    qrefit.disable_qat(model)


@contextmanager
def with_moving_weights(rate: float, model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """NVFP4, with float32 masters that each move by `rate` before each step, as under Adam with a steady gradient.

    They start anywhere within their BF16 step, as trained masters do. `measure` does not time `zero_grad`.
    """
    weights = [weight.data for weight in model.parameters() if weight.ndim > 1]
    starts, steps = [weight.clone() for weight in weights], itertools.count(1)

    def zero_grad() -> None:
        type(model).zero_grad(model)
        moved, generator = rate * next(steps), torch.Generator(model.device).manual_seed(0)
        for weight, start in zip(weights, starts, strict=True):
            noise = torch.rand(2, *weight.shape, generator=generator, device=model.device).sub_(0.5)
            weight.copy_(noise[0].mul_(2**-6).add_(1).mul_(start).add_(noise[1].sign_(), alpha=moved))

    model.zero_grad = zero_grad
    with with_qrefit(qrefit.Recipe("nvfp4", "nvfp4"), model):
        yield model
    torch._foreach_copy_(weights, starts)
    del model.zero_grad


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class TorchaoExperts(torch.nn.Module):
    """torchao's QAT covers only `nn.Linear`, so this applies its quantizer to the stacks, which autograd then keeps."""

    def __init__(self, experts: torch.nn.Module, round_weight: Callable, round_input: Callable) -> None:
        super().__init__()
        self.experts, self.round_weight, self.round_input = experts, round_weight, round_input

    def forward(self, hidden_states: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        view = copy.copy(self.experts)
        for name, weight in self.experts.named_parameters():
            vars(view)[name] = StraightThrough.apply(weight, self.round_weight)
        view._apply_gate = lambda x: StraightThrough.apply(self.experts._apply_gate(x), self.round_input)
        return grouped_mm_experts_forward(view, StraightThrough.apply(hidden_states, self.round_input), *routing)


@contextmanager
def with_torchao(dtype: torch.dtype, experts: str | None, model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.qat import MXFakeQuantizeConfig, MXFakeQuantizedLinear

    weights, inputs = MXFakeQuantizeConfig(dtype), MXFakeQuantizeConfig(torch.float8_e4m3fn)

    def rounded(x: torch.Tensor, config: MXFakeQuantizeConfig) -> torch.Tensor:
        rows = x.detach().flatten(0, -2)
        return MXTensor.to_mx(rows, config.dtype, 32, config.scaling_mode).dequantize(x.dtype).view(x.shape)

    function = torch.compile(rounded, dynamic=False) if experts == "compiled" else rounded
    replaced = []
    for layer in model.model.layers:
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            linear = getattr(layer.self_attn, name)
            replaced.append((layer.self_attn, name, linear, MXFakeQuantizedLinear.from_linear(linear, inputs, weights)))
        if experts:
            stacks = TorchaoExperts(
                layer.mlp.experts, partial(function, config=weights), partial(function, config=inputs)
            )
            replaced.append((layer.mlp, "experts", layer.mlp.experts, stacks))
    for parent, name, _, new in replaced:
        setattr(parent, name, new)
    yield model
    for parent, name, old, _ in replaced:
        setattr(parent, name, old)


def variants(torchao: bool) -> dict[str, Variant]:
    found: dict[str, Variant] = {}
    for format in ("fp8", "mxfp8", "mxfp4", "nvfp4"):
        found[f"qrefit {format}"] = partial(with_qrefit, qrefit.Recipe(format, format))
    for rate in (1e-5, 1e-3):
        found[f"qrefit nvfp4, learning rate {rate:.0e}"] = partial(with_moving_weights, rate)
    for format in ("mxfp4", "nvfp4"):
        found[f"qrefit {format}, experts' weights only"] = partial(
            with_qrefit, qrefit.Recipe(moe=format, activations=False)
        )
    if torchao:
        for format, dtype in (("mxfp8", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)):
            found[f"torchao {format}, attention only"] = partial(with_torchao, dtype, None)
            found[f"torchao {format}"] = partial(with_torchao, dtype, "eager")
        if torch.cuda.is_available():
            found["torchao mxfp4, experts' quantizer compiled"] = partial(with_torchao, dtype, "compiled")
    return found


class Timing(NamedTuple):
    """For one layer: median milliseconds, and the GiB that a forward pass leaves for the backward pass."""

    step: float
    passes: float
    kept: float


def measure(model: torch.nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor, steps: int) -> Timing:
    def now() -> float:
        torch.cpu.synchronize() if x.is_cpu else torch.cuda.synchronize()
        return 1e3 * time.perf_counter()

    timings = []
    for _ in range(2 + steps):
        model.zero_grad()
        x.grad = None
        before, start = torch.cuda.memory_allocated(), now()
        y = model.model(inputs_embeds=x, use_cache=False).last_hidden_state
        kept = torch.cuda.memory_allocated() - before
        y.backward(x.detach())
        del y
        passes = now() - start
        optimizer.step()
        timings.append((now() - start, passes, kept / 2**30))
    return Timing(*(statistics.median(each) / len(model.model.layers) for each in zip(*timings[2:], strict=True)))


def build(layers: int, tiny: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**(TINY if tiny else QWEN3_30B_A3B), num_hidden_layers=layers, vocab_size=256)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def table(model: torch.nn.Module, sequences: int, tokens: int, steps: int, chosen: dict[str, Variant]) -> None:
    shape = sequences, tokens // sequences, model.config.hidden_size
    x = torch.randn(shape, dtype=torch.bfloat16, device=model.device, requires_grad=True)
    print(f"\n{sequences} x {shape[1]} tokens{', gradient checkpointing' * model.is_gradient_checkpointing}")
    print("| Variant | ms a layer | BF16 just before | Added | Without the optimizer | GiB a layer kept |")
    print("|---" * 6 + "|")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    for name, variant in {"BF16": nullcontext, **chosen}.items():
        # Clocks drift as the GPU warms, so each variant has a baseline of its own.
        plain = measure(model, optimizer, x, steps)
        with variant(model):
            own = measure(model, optimizer, x, steps)
        added = f"{own.step / plain.step - 1:+.1%} | {own.passes / plain.passes - 1:+.1%} of {plain.passes:.2f}"
        print(f"| {name} | {own.step:.2f} | {plain.step:.2f} | {added} | {own.kept:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--sequences", type=int, nargs="+", default=[2], help="what the tokens are split into")
    parser.add_argument("--checkpointing", action="store_true", help="add a table with gradient checkpointing")
    parser.add_argument("--compile", action="store_true", help="add a table with each layer compiled")
    parser.add_argument("--no-torchao", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="small shapes, to try the script without a GPU")
    options = parser.parse_args()
    model, tokens = build(options.layers, options.tiny), 64 if options.tiny else TOKENS
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}")
    first, *others = options.sequences
    for sequences in others:
        table(model, sequences, tokens, options.steps, variants(torchao=False))
    if options.checkpointing:
        model.gradient_checkpointing_enable()
        table(model, first, tokens, options.steps, variants(torchao=False))
        model.gradient_checkpointing_disable()
    table(model, first, tokens, options.steps, variants(not options.no_torchao))
    if options.compile:
        torch._dynamo.config.recompile_limit = 32
        for layer in model.model.layers:
            layer.compile(fullgraph=True, dynamic=False)
        print("\nEach layer compiled:")
        chosen = {name: variants(torchao=False)[name] for name in ("qrefit mxfp4", "qrefit nvfp4")}
        table(model, first, tokens, options.steps, chosen)


if __name__ == "__main__":
    main()
