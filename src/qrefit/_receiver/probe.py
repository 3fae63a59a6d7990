"""Random but valid weights. Real ones may be zero or equal across experts, which would hide a wrong copy."""

import secrets

import torch

from qrefit._manifest.entry import Entry, Part


def _between(low: int, high: int, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device=generator.device, generator=generator)


def _random(part: Part, count: int, generator: torch.Generator, level: float) -> torch.Tensor:
    shape, device = (count, *part.shape), generator.device
    if part.name in ("global_scale", "input_scale"):
        # Engines insist that fused matrices agree on these, so they differ by member and `level` alone.
        return (1 + level + torch.arange(count, device=device) / count) * (
            2.0**-13 if part.name == "global_scale" else 0.5
        )
    if part.name == "scale" and part.dtype == torch.uint8:
        return _between(112, 122, shape, generator)
    if part.name == "scale" and part.dtype == torch.float8_e4m3fn:
        return _between(0x60, 0x7F, shape, generator).view(part.dtype)
    if part.name == "scale":
        return (1 + torch.rand(shape, dtype=part.dtype, device=device, generator=generator)) * 2.0**-13
    if part.dtype.itemsize == 1 and part.dtype != torch.bool:
        words = torch.empty(-(-count * part.nbytes // 8), dtype=torch.int64, device=device)
        words.random_(-(2**63), None, generator=generator)
        if part.dtype.is_floating_point:
            words &= ~0x0808080808080808  # With an exponent bit clear, no code is NaN.
        return words.view(part.dtype)[: count * part.nbytes].view(shape)
    if part.dtype.is_floating_point:
        return torch.empty(shape, dtype=part.dtype, device=device).uniform_(-0.05, 0.05, generator=generator)
    return _between(0, 2, shape, generator).to(part.dtype)


def probe_parts(entry: Entry, device: torch.device, level: float = 0) -> dict[str, torch.Tensor]:
    """All the members of an entry, as `Entry.views` would give them. Give a layer's entries one `level`."""
    # Never the same twice: a blank parameter's uninitialized memory may be an earlier probe's.
    generator = torch.Generator(device).manual_seed(secrets.randbits(63))
    return {part.name: _random(part, entry.count, generator, level) for part in entry.parts}
