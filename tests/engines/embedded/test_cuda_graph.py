"""A CUDA graph that was captured before a refit replays the new weights after it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qrefit
from qrefit import EmbeddedEngine, Recipe
from qrefit._formats import families
from tests.live import addresses, differing, live_bytes
from tests.tiny_models import tiny_model

FAMILY = "qwen3_moe"


@torch.no_grad()
def quantized_layers(engine, x):
    """The result of every quantized layer, and of each router with its experts."""
    results = []
    for layer in engine._model.model.layers:
        attention = layer.self_attn
        results += [projection(x) for projection in (attention.q_proj, attention.k_proj, attention.v_proj)]
        results += [attention.o_proj(x), layer.mlp(x)]
    return torch.stack(results)


def inputs(seed, device):
    return torch.randn(1, 32, 256, generator=torch.Generator().manual_seed(seed)).to(device, torch.bfloat16)


def capture(engine, x):
    # Kernels are compiled and libraries allocate their workspaces on first use, which a capture does not allow.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            quantized_layers(engine, x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = quantized_layers(engine, x)

    def replay():
        result.fill_(torch.nan)
        graph.replay()
        return result.clone()

    return replay


def assert_follows_refits(checkpoint, format, device, capture):
    recipe = Recipe(format, format)
    engine = EmbeddedEngine(checkpoint(FAMILY), recipe, device=device)
    x, places = inputs(0, device), addresses(engine)
    replay = capture(engine, x)
    assert torch.equal(replay(), quantized_layers(engine, x))
    with qrefit.connect(engine) as link:
        for seed in (1, 0):
            x.copy_(inputs(seed + 1, device))  # Other tokens go to other experts.
            old = replay()
            link.sync(tiny_model(FAMILY, seed).to(device))
            cold = EmbeddedEngine(checkpoint(FAMILY, seed), recipe, device=device)
            assert differing(live_bytes(engine), live_bytes(cold)) == []
            assert addresses(engine) == places
            new = replay()
            assert torch.equal(new, quantized_layers(cold, x))
            assert (new != old).flatten(1).any(1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("format", families())
def test_a_captured_graph_replays_the_new_weights(checkpoint, format):
    assert_follows_refits(checkpoint, format, "cuda", capture)


def test_the_same_steps_without_a_graph(checkpoint):
    """Keeps the test above in working order on machines with no GPU."""
    assert_follows_refits(checkpoint, "nvfp4", "cpu", lambda engine, x: lambda: quantized_layers(engine, x))


@pytest.mark.parametrize("format", families())
def test_the_layers_do_nothing_that_a_graph_cannot_capture(checkpoint, format):
    seen = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    engine, x = EmbeddedEngine(checkpoint(FAMILY), Recipe(format, format), device="cpu"), inputs(0, "cpu")
    quantized_layers(engine, x)
    with Record():
        quantized_layers(engine, x)
    assert "_grouped_mm" in seen
    # Reading a value on the host, a shape that depends on values, and a tensor made from Python numbers.
    assert not seen & {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "lift_fresh"}


@pytest.mark.gpu
@pytest.mark.parametrize("format", families())
def test_the_gpu_computes_what_the_cpu_does(checkpoint, format):
    recipe = Recipe(format, format, activations=False)
    cpu, gpu = (EmbeddedEngine(checkpoint(FAMILY, num_experts_per_tok=4), recipe, device=d) for d in ("cpu", "cuda"))
    actual = quantized_layers(gpu, inputs(0, "cuda")).cpu()
    torch.testing.assert_close(actual, quantized_layers(cpu, inputs(0, "cpu")), atol=0.02, rtol=0.02)
    assert gpu.generate([[3, 4, 5]], max_new_tokens=3, min_new_tokens=3).shape == (1, 6)
