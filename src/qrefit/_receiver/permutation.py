"""Finds out, from outside, by which table a post-processing step rearranges each expert's bytes.

Every position is given its own number, one hexadecimal digit to an expert, and the output shows where each went.
"""

from collections.abc import Callable, Sequence

import torch

from qrefit._kernels.gather_table import IN_ORDER, Gather

# From rows of input bytes, each of which stands for one expert, to their rows of output bytes.
Respond = Callable[[torch.Tensor], torch.Tensor]


def _numbered(size: int, device: torch.device) -> torch.Tensor:
    """Rows of digits: all 0, all 15, and then each digit of the position."""
    positions = torch.arange(size, dtype=torch.int32, device=device)
    digits = [(positions >> shift).to(torch.uint8) & 15 for shift in range(0, max(size - 1, 1).bit_length(), 4)]
    return torch.stack([torch.zeros_like(digits[0]), torch.full_like(digits[0], 15), *digits])


def _positions(digits: torch.Tensor) -> torch.Tensor:
    return torch.stack([row.int() << (4 * place) for place, row in enumerate(digits[2:])]).sum(0, dtype=torch.int32)


def _table(index: torch.Tensor, size: int) -> torch.Tensor | None:
    return index.view(-1, 4).T.contiguous() if len(index) % 4 == 0 and int(index.max()) < size else None


def learn_codes(respond: Respond, blocks: int, size: int, device: torch.device) -> Gather | None:
    """For packed elements, which keep their values and may move by nibbles."""
    digits = _numbered(2 * size, device)
    out = respond(digits[:, 0::2] | digits[:, 1::2] << 4)
    if out.shape[1] % 4:
        return None
    moved = torch.stack([out & 15, out >> 4], -1).flatten(1)
    positions, constant = _positions(moved).view(-1, 8), (moved[0] == moved[1]).view(-1, 8)
    if bool(constant.all()):
        return None
    # Each word must draw on whole bytes, and order their nibbles as every other word does.
    example = positions[(~constant).sum(1).argmax()].tolist()
    order = list(IN_ORDER)
    if any(low % 2 or high != low + 1 for low, high in zip(example[0::2], example[1::2], strict=True)):
        order.sort(key=example.__getitem__)
    fill = moved[0].view(-1, 8)[:, order].int()
    index = torch.where(constant[:, order[0::2]], ~(fill[:, 0::2] | fill[:, 1::2] << 4), positions[:, order[0::2]] >> 1)
    table = _table(index.flatten(), size)
    return None if table is None else Gather(blocks, table, None, tuple(map(order.index, IN_ORDER)))


def learn_scales(
    respond: Respond, blocks: int, size: int, device: torch.device, alphabet: Sequence[int]
) -> Gather | None:
    """For one-byte scales, which may also be recoded. Every value in `alphabet` is tried."""
    symbols = torch.tensor(alphabet, dtype=torch.uint8, device=device)
    recoded = respond(symbols[:, None].expand(-1, size))
    constant = (recoded == recoded[0]).all(0)
    if bool(constant.all()):
        return None
    images = recoded[:, int(constant.int().argmin())]
    if not bool(((recoded == images[:, None]) | constant).all()):
        return None
    values = torch.zeros(256, dtype=torch.uint8, device=device).index_copy_(0, symbols.long(), images)
    middle = slice(len(alphabet) // 3, len(alphabet) // 3 + 16)
    digit_of = torch.zeros_like(values)
    digit_of[images[middle].long()] = torch.arange(16, dtype=torch.uint8, device=device)
    moved = digit_of[respond(symbols[middle][_numbered(size, device).int()]).int()]
    table = _table(torch.where(constant, ~recoded[0].int(), _positions(moved)), size)
    return None if table is None else Gather(blocks, table, None if torch.equal(images, symbols) else values)
