"""A bucket of mixed jobs gets the definition's bytes at each job's offsets, and nothing else is written."""

import pytest
import torch

from qrefit import _kernels
from qrefit._formats import FORMATS, families
from qrefit._kernels import NO_FAULT, Job, new_fault_flag
from tests.kernels.inputs import assert_same_bits, weights

UNTOUCHED = 0xA5


class Expected:
    """The bytes that a bucket should come to hold."""

    def __init__(self):
        self.bytes = torch.full((1 << 20,), UNTOUCHED, dtype=torch.uint8)
        self.end = 0

    def add(self, tensor):
        start, flat = self.end, tensor.contiguous().view(-1).view(torch.uint8)
        self.bytes[start : start + len(flat)] = flat
        self.end += (len(flat) // 256 + 1) * 256
        return start

    def blank(self, device):
        return torch.full_like(self.bytes, UNTOUCHED, device=device)


def stacked(sources):
    return (sources if isinstance(sources, torch.Tensor) else torch.stack(sources)).cpu()


def mixed_sources(device):
    return [
        [weights(33, 96, seed=seed).to(device) for seed in range(5)],
        weights(3, 130, 160).to(device),
        weights(2, 80, 64).to(device)[:, 40:],
        weights(2, 64, 50).to(device).transpose(1, 2),
        [torch.nn.Parameter(weights(1, 32, dtype=torch.float32).to(device))],
        weights(2, 20, 64, dtype=torch.float64).to(device),
        weights(0, 4, 32).to(device),
        [weights(200, 128, seed=9).to(device)],
    ]


@pytest.mark.parametrize("name", families())
def test_mixed_shapes_layouts_and_dtypes(device, name):
    format, expected, jobs = FORMATS[name], Expected(), []
    for sources in mixed_sources(device):
        quantized = format.quantize(stacked(sources).detach().bfloat16(), format.rules[0])
        parts = [quantized.data, quantized.scale, quantized.global_scale]
        jobs.append(Job(sources, *(expected.add(part) for part in parts if part is not None)))
    out, fault = expected.blank(device), new_fault_flag(device)
    _kernels.quantize_into(out, jobs, format, format.rules[0], torch.bfloat16, fault)
    assert_same_bits(out, expected.bytes)
    assert int(fault) == NO_FAULT


def test_jobs_that_name_one_slot_share_a_global_scale(device):
    format, expected = FORMATS["nvfp4"], Expected()
    gate, up = weights(3, 20, 32, seed=1), weights(3, 600, 32, seed=2)
    earlier = torch.tensor([5.0, 0, 1e4, 0, 7.0])
    shared = earlier.clone()
    shared[1:4] = torch.maximum(earlier[1:4], torch.cat([gate, up], dim=1).abs().amax(dim=(1, 2)))
    jobs = []
    for stack, sources in ((gate, gate.to(device)), (up, list(up.to(device)))):
        parts = format.quantize(stack, "amax", shared[1:4])
        jobs.append(Job(sources, *map(expected.add, (parts.data, parts.scale, parts.global_scale)), slot=1))
    amax, out = earlier.to(device), expected.blank(device)
    _kernels.measure(jobs, torch.bfloat16, amax)
    _kernels.quantize_into(out, jobs, format, "amax", torch.bfloat16, new_fault_flag(device), amax)
    assert_same_bits(amax, shared)
    assert_same_bits(out, expected.bytes)


@pytest.mark.parametrize("name", [*families(), None])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf, 3.4e38], ids=["nan", "inf", "inf once rounded"])
def test_the_fault_flag_names_the_first_bad_matrix(device, name, bad):
    stacks = weights(3, 4, 40, 64, dtype=torch.float32).to(device)
    stacks[1, 2, 39, 63] = stacks[1, 3, 0, 0] = stacks[2, 0, 5, 5] = bad
    jobs = [
        Job(list(stack), i << 16, (i << 16) + 32768, (i << 16) + 49152, tag=100 * i) for i, stack in enumerate(stacks)
    ]
    out, fault = Expected().blank(device), new_fault_flag(device)
    if name is None:
        _kernels.copy_into(out, jobs, torch.bfloat16, fault)
    else:
        _kernels.quantize_into(out, jobs, FORMATS[name], FORMATS[name].rules[0], torch.bfloat16, fault)
    assert int(fault) == 102


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_copies_of_any_shape(device, dtype):
    expected = Expected()
    sources = [
        *mixed_sources(device),
        [weights(7, seed=seed).to(device) for seed in range(3)],
        [weights(20001).to(device)],
        [torch.tensor(1.5, device=device)],
        weights(1, 6, 3, 2, 4).to(device),
        weights(2, 6, 3, 5).to(device).transpose(1, 3),
        weights(1, 64).to(device)[:, ::2],
    ]
    jobs = [Job(source, expected.add(stacked(source).detach().to(dtype))) for source in sources]
    out, fault = expected.blank(device), new_fault_flag(device)
    _kernels.copy_into(out, jobs, dtype, fault)
    assert_same_bits(out, expected.bytes)
    assert int(fault) == NO_FAULT
