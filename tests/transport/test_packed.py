"""The packed delta: exact on good input, as docs/wire.md has it, and a clear error on anything else."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qrefit
from qrefit._kernels.changes import Changes
from qrefit._transport import delta, packed

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@st.composite
def deltas(draw):
    size = draw(st.sampled_from([4, 64, 1000, 1 << 16, 1 << 30]))
    positions = sorted(draw(st.sets(st.integers(0, size - 1) | st.just(size - 1), min_size=1, max_size=60)))
    steps = [draw(st.sampled_from([1, 255]) | st.integers(1, 255)) for _ in positions]
    return Changes(torch.tensor(positions, dtype=torch.int32), torch.tensor(steps, dtype=torch.uint8)), size


def read_plainly(header, raw, size):
    """From the format's description, with Python's integers."""
    count, low, table = header["count"], header["low"], header["table"]

    def field(bits, number):
        nonlocal raw
        length = number if bits == 8 else (number + 7) // 8 * bits
        value, raw = int.from_bytes(raw[:length], "little"), raw[length:]
        return [value >> (bits * place) & (2**bits - 1) for place in range(number)]

    ones = [place for place, bit in enumerate(field(1, count + (size >> low))) if bit]
    places = field(len(table).bit_length(), count)
    positions = [(one - number) << low for number, one in enumerate(ones)]
    for at in range(0, low, 8):
        positions = [each | bits << at for each, bits in zip(positions, field(min(low - at, 8), count), strict=True)]
    rare = iter(raw)
    return positions, [table[place] if place < len(table) else next(rare) for place in places]


@pytest.mark.parametrize("device", DEVICES)
@given(deltas())
def test_there_and_back(device, case):
    changes, size = case
    header, data = packed.encode(Changes(*(each.to(device) for each in changes)), size)
    expected = [each.tolist() for each in changes]
    assert [each.tolist() for each in packed.decode(header, data, size, torch.device(device))] == expected
    assert list(read_plainly(header, bytes(data.tolist()), size)) == expected


def damaged(header, data, draw):
    place, spoilt = draw(st.integers(0, len(data) - 1)), data.clone()
    spoilt[place] ^= draw(st.integers(1, 255))
    key, other = (
        draw(st.sampled_from(sorted(header))),
        st.integers(-1, 70) | st.sampled_from([None, "1", [], [1, 2, 300]]),
    )
    value = draw(other.filter(lambda each: each != header[key]))
    return draw(st.sampled_from([(header, spoilt), (header, data[:place]), (header | {key: value}, data), (7, data)]))


@settings(max_examples=300)
@given(deltas(), st.data())
def test_any_damage_is_refused(case, data):
    with pytest.raises(qrefit.SyncError, match="corrupt"):
        packed.decode(*damaged(*packed.encode(*case), data.draw), case[1], CPU)


@settings(max_examples=500)
@given(deltas(), st.data())
def test_damage_under_a_right_checksum_cannot_reach_outside_the_parcel(case, data):
    header, coded = damaged(*packed.encode(*case), data.draw)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "_checksum", lambda *_: header["checksum"])
        try:
            positions, steps = packed.decode(header, coded, case[1], CPU)
        except qrefit.SyncError as error:
            assert "corrupt" in str(error)
        else:
            listed = positions.tolist()
            assert (
                listed == sorted(set(listed)) and listed[0] >= 0 and listed[-1] < case[1] and len(steps) == len(listed)
            )


@pytest.mark.parametrize("share", [0.0002, 0.004, 0.05])
def test_it_is_little_larger_than_zstandard_s(share):
    generator, size = torch.Generator().manual_seed(0), 1 << 22
    positions = (torch.rand(size, generator=generator) < share).nonzero()[:, 0].int()
    signs = torch.randint(2, positions.shape, generator=generator) * 2 - 1
    changes = Changes(positions, (signs * torch.empty_like(signs).geometric_(0.6, generator=generator)).byte())
    assert len(packed.encode(changes, size)[1]) < 1.25 * len(delta.encode(changes))
