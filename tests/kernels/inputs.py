"""Inputs that are hard to quantize, and comparison by bits."""

import torch

from qrefit._formats import FORMATS, families

RULES = [(name, rule) for name in families() for rule in FORMATS[name].rules]


def every_value(dtype=torch.bfloat16):
    """Every finite 16-bit value, in order of bits."""
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    return values[values.isfinite()]


def every_value_in_blocks(dtype=torch.bfloat16):
    """Rows of 256 in which every value meets its neighbours, strangers, and an amax up to 2^20 times its own size."""
    values = every_value(dtype)
    shuffled = values[torch.randperm(len(values), generator=seeded())]
    sliding = torch.stack([values.roll(shift) for shift in (0, 77, 389, 2500)], dim=1)
    return torch.cat([values, shuffled, sliding.flatten()]).view(-1, 256)


def every_amax(block, dtype=torch.bfloat16, stride=1):
    """Blocks of a row whose first element is each value in turn, and whose others are fractions of it."""
    amax = every_value(dtype)[::stride, None].float()
    fractions = torch.rand(len(amax), block, generator=seeded()) * 2 - 1
    fractions[:, 0] = 1
    return (amax * fractions).to(dtype)


def weights(*shape, dtype=torch.bfloat16, seed=0):
    """Normal values whose size differs from row to row, with a few zeros of either sign."""
    generator = seeded(seed)
    values = torch.randn(shape, generator=generator) * 2 ** (3 * torch.randn((*shape[:-1], 1), generator=generator) - 5)
    return (values * (torch.rand(shape, generator=generator) > 0.02)).to(dtype)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_same_bits(actual, expected):
    """Equal down to the sign of zero. Any NaN equals any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.detach().cpu().contiguous().flatten(), expected.detach().cpu().contiguous().flatten()
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.dtype.itemsize]
    wrong = (actual.view(integer) != expected.view(integer)) & ~(actual.float().isnan() & expected.float().isnan())
    where = wrong.nonzero().flatten()[:5]
    assert not len(where), (
        f"{int(wrong.sum())} of {len(wrong)} differ, at {where.tolist()}: "
        f"{actual.float()[where].tolist()} for {expected.float()[where].tolist()}"
    )


def assert_same_quantized(actual, expected):
    assert_same_bits(actual.scale, expected.scale)
    assert_same_bits(actual.data, expected.data)
    assert (actual.global_scale is None) == (expected.global_scale is None)
    if expected.global_scale is not None:
        assert_same_bits(actual.global_scale, expected.global_scale)
