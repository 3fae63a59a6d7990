"""What only a real GPU can show."""

import pytest
import torch

from qrefit import _kernels
from qrefit._formats import FORMATS, families
from qrefit._kernels import NO_FAULT, Job, new_fault_flag
from tests.kernels.inputs import RULES, assert_same_bits, assert_same_quantized, every_value_in_blocks, weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("name", "rule"), RULES)
def test_the_definition_gives_the_same_bits_on_both_devices(name, rule):
    weight = every_value_in_blocks()
    assert_same_quantized(FORMATS[name].quantize(weight.cuda(), rule), FORMATS[name].quantize(weight, rule))


@pytest.mark.parametrize("name", families())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_many_random_values(name, dtype):
    format, generator = FORMATS[name], torch.Generator("cuda").manual_seed(0)
    weight = torch.randn(512, 256, 512, device="cuda", generator=generator)
    weight = (weight * 2 ** (12 * torch.randn(512, 1, 1, device="cuda", generator=generator))).to(dtype)
    actual, expected = _kernels.quantize(weight, format, format.rules[0]), format.quantize(weight, format.rules[0])
    assert torch.equal(actual.data.view(torch.uint8), expected.data.view(torch.uint8))
    assert torch.equal(actual.scale.view(torch.uint8), expected.scale.view(torch.uint8))


@pytest.mark.parametrize("name", families())
@pytest.mark.parametrize("shape", [(1, 2**19 + 128, 8192), (130, 4096, 8192)], ids=["one matrix", "a stack"])
def test_offsets_past_32_bits(name, shape):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    format, tail = FORMATS[name], weights(128, 8192)
    weight = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    weight[-1, -128:] = tail
    expected = format.quantize(tail, format.rules[0])
    actual = _kernels.quantize(weight, format, format.rules[0])
    assert_same_bits(actual.data[-1, -128:], expected.data)
    assert_same_bits(actual.scale[-1, -len(expected.scale) :], expected.scale)
    zero = format.quantize(torch.zeros_like(tail), format.rules[0]).data.view(torch.uint8).max()
    assert set(map(int, actual.data.view(torch.uint8).flatten()[: -expected.data.numel()].aminmax())) == {int(zero)}
    assert_same_bits(_kernels.dequantize(actual, torch.bfloat16)[-1, -128:], expected.dequantize(torch.bfloat16))
    del actual
    for left in (0, 128):  # Contiguous, then strided.
        values = _kernels.fake_quantize(weight[:, :, left:], format, format.rules[0])[-1, -128:].clone()
        assert_same_bits(values, format.fake_quantize(tail[:, left:], format.rules[0]).bfloat16())
    del weight
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", families())
def test_a_cuda_graph_replays_on_new_values(name):
    format, scale = FORMATS[name], torch.tensor(0.01, device="cuda")
    weight, new = weights(2, 130, 256).cuda(), weights(2, 130, 256, seed=1)
    quantized = _kernels.quantize(weight, format, format.rules[0])

    def forward():
        return (
            _kernels.fake_quantize(weight, format, format.rules[0]),
            _kernels.fake_quantize_input(weight, format, scale),
            _kernels.dequantize(quantized, torch.bfloat16),
        )

    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fake, activations, values = forward()
    expected = format.quantize(new, format.rules[0])
    weight.copy_(new)
    for part in ("data", "scale", "global_scale")[: 2 + format.has_global]:
        getattr(quantized, part).copy_(getattr(expected, part))
    graph.replay()
    assert_same_bits(fake, expected.dequantize(torch.bfloat16))
    assert_same_bits(values, expected.dequantize(torch.bfloat16))
    assert_same_bits(activations, format.fake_quantize_input(new, 0.01))


def test_tables_survive_a_busy_device_without_waiting_for_it():
    format, sources = FORMATS["mxfp8"], weights(200, 32, 64).cuda()
    out, fault = torch.zeros(200, 4096, dtype=torch.uint8, device="cuda"), new_fault_flag(sources.device)
    buckets = [[Job([source], 4096 * index, 4096 * index + 2048)] for index, source in enumerate(sources)]
    _kernels.quantize_into(out.view(-1), buckets[0], format, "round_up", torch.bfloat16, fault)
    torch.cuda._sleep(10**8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for jobs in buckets:
            _kernels.quantize_into(out.view(-1), jobs, format, "round_up", torch.bfloat16, fault)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(out[:, :2048], format.quantize(sources.cpu(), "round_up").data.view(torch.uint8).flatten(1))
    assert int(fault) == NO_FAULT


@pytest.mark.parametrize("name", families())
def test_a_bucket_of_mixed_shapes_is_one_launch(name, monkeypatch):
    from qrefit._kernels.gpu import launch

    steps, start = [], launch._start
    monkeypatch.setattr(launch, "_start", lambda step, *rest: (steps.append(step.op), start(step, *rest)))
    sources = [list(weights(3, 64, 96).cuda()), weights(2, 260, 128).cuda()[:, 130:], [weights(5, 32).cuda()]]
    jobs = [Job(source, i << 16, (i << 16) + 40960, (i << 16) + 49152) for i, source in enumerate(sources)]
    out, format = torch.empty(3 << 16, dtype=torch.uint8, device="cuda"), FORMATS[name]
    _kernels.quantize_into(out, jobs, format, format.rules[0], torch.bfloat16, new_fault_flag(out.device))
    assert steps == ["measure"] * format.has_global + ["quantize"]
