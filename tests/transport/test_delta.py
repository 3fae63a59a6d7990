"""The delta's coding: exact on good input, and a clear error on anything else."""

import pytest
import torch
import xxhash
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import qrefit
from qrefit._kernels.changes import Changes
from qrefit._transport import delta

SIZE = 1 << 24
POSITIONS = st.sets(
    st.integers(0, 300) | st.integers(0, SIZE - 1) | st.sampled_from([65534, 65535, 65536]), max_size=40
)


def changes_at(positions):
    positions = torch.tensor(sorted(positions), dtype=torch.int32)
    return Changes(positions, (positions % 255 + 1).to(torch.uint8))


def with_checksum(body):
    return xxhash.xxh3_64_intdigest(body).to_bytes(8, "little") + body


def damaged(raw, data):
    place = data.draw(st.integers(0, len(raw) - 1))
    flipped = raw[:place] + bytes([raw[place] ^ data.draw(st.integers(1, 255))]) + raw[place + 1 :]
    return data.draw(st.sampled_from([flipped, raw[:place], raw + raw[place:], raw[:place] + raw[place + 1 :]]))


@given(POSITIONS)
def test_there_and_back(positions):
    changes = changes_at(positions)
    assert all(map(torch.equal, delta.decode(delta.encode(changes), SIZE), changes))


@settings(max_examples=300)
@given(POSITIONS, st.data())
def test_any_damage_is_refused(positions, data):
    with pytest.raises(qrefit.SyncError, match="corrupt"):
        delta.decode(damaged(delta.encode(changes_at(positions)), data), SIZE)


@settings(max_examples=500)
@given(POSITIONS, st.data())
def test_damage_under_a_right_checksum_cannot_reach_outside_the_chunk(positions, data):
    try:
        found = delta.decode(with_checksum(damaged(delta.encode(changes_at(positions))[8:], data)), SIZE)
    except qrefit.SyncError as error:
        assert "corrupt" in str(error)
    else:
        listed = found.positions.tolist()
        assert (
            listed == sorted(set(listed)) and all(0 <= at < SIZE for at in listed) and len(found.steps) == len(listed)
        )


def test_a_delta_for_a_larger_chunk_is_refused():
    with pytest.raises(qrefit.SyncError, match="reaches past"):
        delta.decode(delta.encode(changes_at({5, 100})), 100)


def test_a_stream_that_expands_beyond_its_count_is_refused():
    bomb, empty = zstandard.compress(bytes(1 << 24)), zstandard.compress(b"")
    body = delta._HEADER.pack(1, 0, len(bomb), len(bomb), len(empty), len(bomb)) + bomb * 2 + empty + bomb
    with pytest.raises(qrefit.SyncError, match="cannot be decoded"):
        delta.decode(with_checksum(body), SIZE)
