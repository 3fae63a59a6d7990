"""Changes, digests and gathers, against plain Python. With TRITON_INTERPRET=1 the GPU's kernels run on the CPU."""

import os

import pytest
import torch
import xxhash

from qrefit._kernels import compare, gather, moves

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(compare, "has_triton", lambda device: True)
    return request.param


def noise(size, seed, low=0, high=256, dtype=torch.uint8):
    return torch.randint(low, high, size, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def test_changes_are_exact_and_in_order(device):
    pairs, expected = [], []
    for seed, (size, share) in enumerate([(20_004, 0.01), (8192, 0), (4, 0.25), (1001, 0.2), (9000, 0.9), (640, 0.3)]):
        old = noise((size,), seed)
        where = torch.randperm(size, generator=torch.Generator().manual_seed(seed))[: int(size * share)].sort().values
        if size == 640:
            where = torch.arange(size - 192, size)  # Whole words of marks, up to the last byte.
        new, steps = old.clone(), noise(where.shape, seed, low=1)
        new[where] += steps
        pairs.append((new.to(device), old.to(device)))
        expected.append(None if share > 0.5 else [where.tolist(), steps.tolist()])
    taken = compare.take_changes(pairs, lambda size: size / 2)
    assert [changes and [each.tolist() for each in changes] for changes in taken] == expected
    assert all(torch.equal(new, old) for new, old in pairs)


def sums_in_python(raw):
    keys = [xxhash.xxh3_64_intdigest(index.to_bytes(4, "little")) | 1 for index in range(1024)]
    words = [int.from_bytes(raw[at : at + 4], "little") for at in range(0, len(raw), 4)]
    sums = (sum(map(int.__mul__, words[at : at + 1024], keys)) % 2**64 for at in range(0, len(words), 1024))
    return b"".join(each.to_bytes(8, "little") for each in sums)


@pytest.mark.parametrize("size", [256, 4096, 45_312])
def test_the_digest_is_as_the_wire_format_defines_it(device, size):
    buffer = noise((size,), size)
    expected = xxhash.xxh3_128_hexdigest(sums_in_python(sums_in_python(bytes(buffer.tolist()))), seed=size)
    assert compare.digest(buffer.to(device)) == expected


def test_the_digest_sees_one_bit_and_swapped_blocks(device):
    buffer = noise((3, 4096), 0).to(device)
    flipped = buffer.clone()
    flipped[1, -1] ^= 0x80
    assert len({compare.digest(each.flatten()) for each in (buffer, flipped, buffer[[1, 0, 2]])}) == 3


@pytest.mark.parametrize("recoded", [False, True])
def test_a_gather_follows_its_table(device, recoded):
    source, table = noise((11, 50), 0), noise((4, 30), 1, -256, 50, torch.int32)
    values, nibbles = (noise((256,), 2), (0, 2, 4, 6, 1, 3, 5, 7)) if recoded else (None, gather.IN_ORDER)
    expected = []
    for block in source.tolist():
        for word in table.T.tolist():
            raw = [~at if at < 0 else int(values[block[at]]) if recoded else block[at] for at in word]
            halves = [half for byte in raw for half in (byte & 15, byte >> 4)]
            expected += [halves[nibbles[at]] | halves[nibbles[at + 1]] << 4 for at in range(0, 8, 2)]
    out, apply = torch.zeros(len(expected), dtype=torch.uint8, device=device), gather.gather_into
    if INTERPRETED:
        from qrefit._kernels.gpu.gather import launch_gather as apply
    apply(
        out,
        source.flatten().to(device),
        gather.Gather(11, table.to(device), values.to(device) if recoded else None, nibbles),
    )
    assert out.tolist() == expected


def test_moves_copy_their_rows_and_nothing_else(device, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(moves, "has_triton", lambda device: True)
    source, batch = noise((100_000,), 0).to(device), moves.Moves()
    target, expected = (noise((100_000,), 1).to(device) for _ in range(2))
    for rows, to, at in [((1, 8), 0, 16), ((3, 16_392, 16_400, 20_000), 8, 40), ((5, 24, 0, 32), 90_000, 99_976)]:
        rows = moves.Rows(*rows)
        assert batch.add(target, source, rows, to, at) == (INTERPRETED or device == "cuda")
        for row in range(rows.number if INTERPRETED or device == "cuda" else 0):
            expected[to + row * rows.target_step :][: rows.width] = source[at + row * rows.source_step :][: rows.width]
    assert not batch.add(target, source, moves.Rows(1, 12)) and not batch.add(target, source, moves.Rows(1, 8), 4)
    batch.launch()
    assert torch.equal(target, expected)
